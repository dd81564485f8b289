#include "owning/contents.h"

#include "host/views.h"

namespace leanstep::owning {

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

void check_readable(const Scalar& scalar, const std::string& name, Device device) {
  if (scalar.address == nullptr || scalar.device == Device::cpu() || scalar.device == device) return;
  throw Unsupported(name + " is on " + to_string(scalar.device) + ", and the parameters are on " + to_string(device) +
                    ". Move it there, or to the CPU");
}

void check_options(const Options& options, Device device) {
  validate(options);
  const std::vector<std::string> names = option_names(rule_name(options));
  const std::vector<Scalar> values = option_values(options);
  for (std::size_t i = 0; i < values.size(); ++i) check_readable(values[i], names[i], device);
  const auto* adafactor = std::get_if<AdafactorOptions>(&options);
  if (adafactor != nullptr && adafactor->relative_step &&
      (adafactor->lr.address != nullptr || adafactor->lr.value != 0)) {
    throw InvalidArgument("Adafactor's relative schedule would ignore lr. Clear relative_step, or leave lr at 0");
  }
}

}  // namespace leanstep::owning
