#include "owning/contents.h"

#include <tuple>

#include "host/options.h"

namespace leanstep::owning {

const ProdigyOptions* Contents::prodigy() const {
  for (const GroupRecord& group : groups) {
    if (const auto* found = std::get_if<ProdigyOptions>(&group.options)) return found;
  }
  return nullptr;
}

std::string label_of(const Trainable& parameter, std::size_t position) {
  return "parameter " + (parameter.name.empty() ? std::to_string(position) : "'" + parameter.name + "'");
}

void check_settings(const Settings& settings) {
  if (!(settings.max_grad_norm > 0)) {
    throw InvalidArgument("max_grad_norm is " + std::to_string(settings.max_grad_norm) +
                          ", but must be above 0, or kNoLimit for no clipping");
  }
  if (settings.nonfinite > NonFinite::kThrow) throw InvalidArgument("nonfinite is not one of the three policies");
  if (settings.nonfinite_patience < 0) {
    throw InvalidArgument("nonfinite_patience is " + std::to_string(settings.nonfinite_patience) +
                          ", but must be at least 0");
  }
}

void check_options(const Options& options, Device device) {
  Hyperparameters(options, {}).readable_on(device);
  const auto* adafactor = std::get_if<AdafactorOptions>(&options);
  if (adafactor != nullptr && adafactor->relative_step &&
      (adafactor->lr.address != nullptr || adafactor->lr.value != 0)) {
    throw InvalidArgument("Adafactor's relative schedule would ignore lr. Clear relative_step, or leave lr at 0");
  }
}

void check_shared_options(const std::vector<GroupRecord>& groups) {
  const auto shared = [](const ProdigyOptions& o) {
    const Scalar& beta = may_be_nonzero(o.beta3) ? o.beta3 : o.beta2;
    return std::tuple(may_be_nonzero(o.beta3), beta.value, beta.address, o.d0, o.d_coef, o.growth_rate);
  };
  const ProdigyOptions* first = nullptr;
  for (const GroupRecord& group : groups) {
    const auto* own = std::get_if<ProdigyOptions>(&group.options);
    if (first == nullptr) first = own;
    if (own == nullptr || shared(*own) == shared(*first)) continue;
    throw InvalidArgument(
        "Prodigy's groups share one estimate, so give them the same d0, d_coef, growth_rate and "
        "beta3, which by default follows beta2");
  }
}

}  // namespace leanstep::owning
