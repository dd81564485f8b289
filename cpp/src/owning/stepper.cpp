#include "owning/stepper.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace leanstep::owning {
namespace {

// The key is the position, as in Python.
Parameter parameter_at(const Contents& contents, std::size_t position, const Tensor& grad, Health* health) {
  const Trainable& own = contents.parameters[position];
  return {own.weight, grad, contents.states[position].tensors(), position, health, {}, label_of(own, position)};
}

void check_loss_scale(const LossScale& loss_scale, Device device) {
  check_readable(loss_scale.grad_scale, "grad_scale", device);
  check_readable(loss_scale.found_inf, "found_inf", device);
  if (loss_scale.grad_scale.device != Device::cpu()) return;
  const double scale = fetch(loss_scale.grad_scale, {});
  if (!(scale > 0 && std::isfinite(scale))) {
    throw InvalidArgument("grad_scale is " + std::to_string(scale) + ", but must be finite and above 0");
  }
}

}  // namespace

void Stepper::admit_last_group(const Contents& contents, const Execution& execution) {
  const GroupRecord& group = contents.groups.back();
  std::vector<Parameter> parameters;
  for (std::size_t position = group.begin; position < group.end; ++position) {
    const Trainable& own = contents.parameters[position];
    parameters.push_back(parameter_at(contents, position, own.grad.value_or(own.weight), nullptr));
  }
  reserve(Step(group.options, group.storage, parameters).workspace_bytes());
  monitor_.resize(contents.parameters.size(), execution);
}

void Stepper::reserve(std::size_t bytes) {
  if (bytes <= workspace_.bytes()) return;
  Buffer larger(bytes, device_);
  if (std::exchange(captured_, false)) retired_.push_back(std::move(workspace_));
  workspace_ = std::move(larger);
}

void Stepper::step(const Contents& contents, const Execution& execution, const LossScale& loss_scale) {
  check_loss_scale(loss_scale, device_);
  std::vector<Step> steps;
  std::int64_t values = 0;
  std::size_t bytes = 0;
  for (const GroupRecord& group : contents.groups) {
    std::vector<Parameter> parameters;
    for (std::size_t position = group.begin; position < group.end; ++position) {
      const Trainable& own = contents.parameters[position];
      if (!own.grad) continue;
      parameters.push_back(parameter_at(contents, position, *own.grad, monitor_.health_of(position)));
      values += own.weight.shape.product();
    }
    bytes = std::max(bytes, steps.emplace_back(group.options, group.storage, parameters).workspace_bytes());
  }

  const Settings& settings = contents.settings;
  const bool throws = settings.nonfinite == NonFinite::kThrow;
  const bool capturing = is_capturing(device_, execution);
  if (capturing && throws) {
    throw InvalidArgument("NonFinite::kThrow waits for the GPU, so it cannot be captured in a graph. Use kSkipStep");
  }
  if (capturing && bytes > workspace_.bytes()) {
    throw InvalidArgument("these gradients need a larger workspace. Run one step with them before capturing a graph");
  }
  reserve(bytes);
  captured_ = captured_ || capturing;
  const Workspace workspace{workspace_.data(), workspace_.bytes()};
  const bool watches = settings.nonfinite_patience != 0 && !capturing;

  Control control;
  control.seed = settings.seed;
  control.grad_scale = loss_scale.grad_scale;
  control.found_inf = loss_scale.found_inf;
  control.max_grad_norm = settings.max_grad_norm;
  control.skip_step_on_nonfinite = settings.nonfinite != NonFinite::kSkipElement;
  control.skipped = watches ? monitor_.tally() : nullptr;
  if (control.max_grad_norm != kNoLimit || control.skip_step_on_nonfinite) {
    const std::vector<Health> before = throws ? health(execution) : std::vector<Health>{};
    control.summary = monitor_.summary();
    zero_bytes(control.summary, sizeof(GradientSummary), device_, execution);
    for (const Step& each : steps) each.scan(control, workspace, execution);
    if (throws) throw_if_nonfinite(contents, before, execution);
  }
  for (const Step& each : steps) each.run(control, workspace, execution);
  if (watches) monitor_.after_step(values, settings.nonfinite_patience, execution);
}

// A scan counts nothing under found_inf, where an overflow is routine.
void Stepper::throw_if_nonfinite(const Contents& contents, const std::vector<Health>& before,
                                 const Execution& execution) const {
  constexpr int kMostNamed = 5;
  const std::vector<Health> after = health(execution);
  std::int64_t count = 0;
  int culprits = 0;
  std::string names;
  for (std::size_t position = 0; position < after.size(); ++position) {
    const std::int64_t own = after[position].skipped_values - before[position].skipped_values;
    if (own == 0) continue;
    count += own;
    if (++culprits <= kMostNamed) {
      names += (names.empty() ? "" : ", ") + label_of(contents.parameters[position], position);
    }
  }
  if (count == 0) return;
  if (culprits > kMostNamed) names += " and " + std::to_string(culprits - kMostNamed) + " more";
  throw NonFiniteError(std::to_string(count) + " gradient values are NaN or infinite, in " + names +
                       ". No weight or state has changed. Check the batch and the lr, or use NonFinite::kSkipStep or "
                       "kSkipElement to carry on past such gradients");
}

}  // namespace leanstep::owning
