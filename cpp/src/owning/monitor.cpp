#include "owning/monitor.h"

#include <algorithm>
#include <string>
#include <utility>

#include "leanstep/errors.h"

namespace leanstep::owning {

Monitor::Monitor(Device device, const Execution& execution) : counters_(sizeof(Counters), device) {
  const Counters zeros;
  copy_bytes(counters_.data(), &zeros, sizeof(zeros), device, execution);
}

void Monitor::resize(std::size_t parameters, const Execution& execution) {
  std::vector<Health> counts = health(execution);
  counts.resize(parameters);
  Buffer resized(parameters * sizeof(Health), counters_.device());
  copy_bytes(resized.data(), counts.data(), resized.bytes(), resized.device(), execution);
  health_ = std::move(resized);
}

std::vector<Health> Monitor::health(const Execution& execution) const {
  std::vector<Health> counts(health_.bytes() / sizeof(Health));
  copy_bytes(counts.data(), health_.data(), health_.bytes(), health_.device(), execution);
  return counts;
}

void Monitor::after_step(std::int64_t values, std::int64_t patience, const Execution& execution) {
  const Device device = counters_.device();
  values_.push_back(values);
  const std::int64_t period = device == Device::cpu() ? 1 : std::min(patience, kWindow);
  if (static_cast<std::int64_t>(values_.size()) < period) return;

  const std::vector<std::int64_t> totals = std::exchange(values_, {});
  const auto seen = fetch<Counters>(counters(), device, execution);
  zero_bytes(counters()->skipped, sizeof(seen.skipped), device, execution);
  bool stalled = false;
  for (std::size_t i = 0; i < totals.size(); ++i) {
    streak_ = 2 * seen.skipped[i] > totals[i] ? streak_ + 1 : 0;
    stalled = stalled || streak_ >= patience;
  }
  if (!stalled) return;
  streak_ = 0;
  throw NonFiniteError(
      "training has stopped making progress: most values were NaN or infinite, and were skipped, in " +
      std::to_string(patience) +
      " steps in a row. Try a lower lr or a longer warm-up, or bfloat16 in place of float16. health() tells which "
      "parameter went first");
}

}  // namespace leanstep::owning
