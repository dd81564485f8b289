#include "leanstep/step.h"

#include <algorithm>
#include <utility>

#include "host/pass.h"

namespace leanstep {
namespace {

std::string name_at(const std::vector<Parameter>& parameters, std::size_t index) {
  return parameters[index].name.empty() ? "parameter " + std::to_string(index) : parameters[index].name;
}

// Two teams would update such a weight at once.
void reject_shared_weights(const std::vector<Parameter>& parameters, const std::vector<Entry>& entries) {
  std::vector<std::pair<std::uintptr_t, std::size_t>> starts;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (entries[i].work.elements != 0) starts.emplace_back(reinterpret_cast<std::uintptr_t>(entries[i].work.weight), i);
  }
  std::sort(starts.begin(), starts.end());
  const auto twin = std::adjacent_find(starts.begin(), starts.end(), [](auto a, auto b) { return a.first == b.first; });
  if (twin == starts.end()) return;
  throw InvalidArgument(name_at(parameters, twin[0].second) + " and " + name_at(parameters, twin[1].second) +
                        " share memory. Tie weights by using one parameter in both places, and list it once");
}

}  // namespace

struct Step::Plan {
  Options options;
  RuleFacts rule;
  Device device;
  bool sharded = false;
  std::vector<Entry> entries;
  std::vector<std::vector<const Entry*>> passes;
  std::size_t workspace_bytes = 0;

  // A tensor that needs a packed copy gets a pass to itself, so that only one copy exists at a time. Shards all go
  // together, because every rank has to make the same exchanges.
  void divide_into_passes() {
    std::vector<const Entry*> together;
    for (const Entry& entry : entries) {
      if (entry.is_staged() && !sharded) {
        passes.push_back({&entry});
      } else {
        together.push_back(&entry);
      }
    }
    if (!together.empty()) passes.push_back(std::move(together));
    for (const auto& pass : passes) workspace_bytes = std::max(workspace_bytes, Pass(pass, rule, nullptr).bytes());
  }

  Pass::Target target(const Control& control, const Workspace& workspace, const Execution& execution) const {
    const bool misaligned = reinterpret_cast<std::uintptr_t>(workspace.data) % 16 != 0;
    if (workspace.bytes < workspace_bytes || misaligned || (workspace.data == nullptr && workspace_bytes != 0)) {
      throw InvalidArgument("the workspace needs " + std::to_string(workspace_bytes) + " bytes, aligned to 16");
    }
    if (!(control.max_grad_norm > 0)) throw InvalidArgument("max_grad_norm must be above 0");
    if ((control.max_grad_norm != kNoLimit || control.skip_step_on_nonfinite) && control.summary == nullptr) {
      throw InvalidArgument("max_grad_norm and skip_step_on_nonfinite need Control::summary, filled in by Step::scan");
    }
    Context context{};
    pack_options(options, device, context);
    context.grad_scale = readable_on(device, control.grad_scale, "grad_scale");
    context.found_inf = readable_on(device, control.found_inf, "found_inf");
    context.max_grad_norm = control.max_grad_norm;
    context.summary = control.summary;
    context.skipped = control.skipped;
    context.seed = control.seed;
    context.maximize = rule.maximize;
    context.skip_step_on_nonfinite = control.skip_step_on_nonfinite;
    context.needs_norms = rule.needs.norms;
    return {context, device, execution};
  }
};

Step::Step(const Options& options, const Storage& storage, const std::vector<Parameter>& parameters) {
  validate(options, storage);
  auto plan = std::make_unique<Plan>();
  plan->options = options;
  plan->rule = facts_of(options);
  plan->entries.reserve(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    try {
      if (i == 0) {
        plan->device = parameters[0].weight.device;
        plan->sharded = parameters[0].shard.has_value();
        require_device(plan->device);
      }
      if (parameters[i].shard.has_value() != plan->sharded) {
        throw InvalidArgument("only some parameters are sharded. Use one Step for those and one for the rest");
      }
      plan->entries.emplace_back(plan->rule.needs, storage, parameters[i], plan->device);
    } catch (const InvalidArgument& error) {
      throw InvalidArgument(name_at(parameters, i) + ": " + error.what());
    } catch (const Unsupported& error) {
      throw Unsupported(name_at(parameters, i) + ": " + error.what());
    }
  }
  reject_shared_weights(parameters, plan->entries);
  plan->divide_into_passes();
  plan_ = std::move(plan);
}

Step::Step(Step&&) noexcept = default;
Step& Step::operator=(Step&&) noexcept = default;
Step::~Step() = default;

std::size_t Step::workspace_bytes() const { return plan_->workspace_bytes; }

void Step::scan(const Control& control, const Workspace& workspace, const Execution& execution) const {
  if (control.summary == nullptr) throw InvalidArgument("Step::scan needs Control::summary");
  if (plan_->passes.empty()) return;
  const Pass::Target target = plan_->target(control, workspace, execution);
  for (const auto& pass : plan_->passes) Pass(pass, plan_->rule, workspace.data).scan(target, control.summary);
}

void Step::run(const Control& control, const Workspace& workspace, const Execution& execution) const {
  if (plan_->passes.empty()) return;
  if (plan_->sharded != static_cast<bool>(control.exchange)) {
    throw InvalidArgument("Control::exchange must be given for sharded parameters, and only for them");
  }
  const Pass::Target target = plan_->target(control, workspace, execution);
  for (const auto& pass : plan_->passes) Pass(pass, plan_->rule, workspace.data).run(target, control.exchange);
}

}  // namespace leanstep
