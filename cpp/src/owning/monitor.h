// The counters that kernels write, and the judgement that training has stalled.
#pragma once

#include <cstdint>
#include <vector>

#include "leanstep/step.h"
#include "owning/buffer.h"

namespace leanstep::owning {

class Monitor {
 public:
  Monitor(Device device, const Execution& execution);

  // Keeps the counts so far. If it throws, nothing has changed.
  void resize(std::size_t parameters, const Execution& execution);

  // Addresses on the device.
  Health* health_of(std::size_t position) const { return reinterpret_cast<Health*>(health_.data()) + position; }
  GradientSummary* summary() const { return &counters()->summary; }
  std::int64_t* tally() const { return counters()->skipped + values_.size(); }

  std::vector<Health> health(const Execution& execution) const;

  // Follows a step over `values` weights that was given tally(). Throws NonFiniteError when patience runs out.
  void after_step(std::int64_t values, std::int64_t patience, const Execution& execution);

 private:
  static constexpr std::int64_t kWindow = 50;  // the most steps between two looks at a GPU's tallies

  struct Counters {
    GradientSummary summary;
    std::int64_t skipped[kWindow] = {};  // in each step since the last look
  };

  Counters* counters() const { return reinterpret_cast<Counters*>(counters_.data()); }

  Buffer counters_;
  Buffer health_;
  std::vector<std::int64_t> values_;  // in each step since the last look
  std::int64_t streak_ = 0;
};

}  // namespace leanstep::owning
