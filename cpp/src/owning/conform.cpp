#include "owning/conform.h"

#include <algorithm>
#include <string_view>

#include "host/views.h"
#include "leanstep/errors.h"
#include "maps/formats.h"

namespace leanstep::owning {
namespace {

constexpr const char* kHeader = "_header";
constexpr const char* kResidual = "residual";
constexpr const char* kSecondMoment = "exp_avg_sq";  // what a ratio is relative to
constexpr const char* kMisfit = "It does not fit the parameter";

bool ends_with(std::string_view text, std::string_view end) {
  return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}

bool is_bookkeeping(const std::string& name) { return name == "step" || name == kResidual; }
bool is_moment(const std::string& name) { return !is_bookkeeping(name) && !ends_with(name, kHeader); }

bool follows_weight(const std::string& name) {
  return name == kResidual || (is_moment(name) && !ends_with(name, "_row") && !ends_with(name, "_col"));
}

Tensor tensor_in(const State& state, const std::string& name) {
  if (const std::optional<Tensor> tensor = state.find(name)) return *tensor;
  throw InvalidArgument("the state lacks " + name);
}

// Throws unless `tensor` has the shape and the order of `like`.
void require_like(const Tensor& tensor, const std::string& name, DType dtype, const Tensor& like) {
  require(tensor, {"the state ", name.c_str()}, dtype, like.shape, Device::cpu(), kMisfit);
  require_strides(tensor, {"the state ", name.c_str()}, like.strides, kMisfit);
}

void copy_values(const Tensor& to, const Tensor& from, const std::string& name) {
  require_like(from, name, to.dtype, to);
  copy_bytes(to.data, from.data, bytes_of(to.dtype, to.shape), Device::cpu(), {});
}

// Empty for a moment that is stored as it is.
std::optional<Quantized> quantized_in(const State& state, const std::string& name) {
  const Tensor codes = tensor_in(state, name);
  const std::optional<Tensor> header = state.find(name + kHeader);
  if (!header) return std::nullopt;
  for (const Format format : kQuantizedFormats) {
    const std::int64_t words = header_shape(format, {})[2];
    if (code_dtype(format) == codes.dtype && header->shape.size() == 3 && header->shape[2] == words) {
      return Quantized{format, codes, *header};
    }
  }
  throw InvalidArgument("the codes and the header of " + name + " are in no known format");
}

class Floats {
 public:
  explicit Floats(const Tensor& like)
      : buffer_(bytes_of(DType::kFloat32, like.shape), Device::cpu()),
        tensor_{buffer_.data(), DType::kFloat32, like.shape, Device::cpu(), like.strides} {}

  const Tensor& tensor() const { return tensor_; }

 private:
  Buffer buffer_;
  Tensor tensor_;
};

Floats decode(const State& state, const std::string& name, const Tensor& like, const Execution& execution) {
  Floats values(like);
  const std::optional<Quantized> stored = quantized_in(state, name);
  if (!stored) {
    copy_values(values.tensor(), tensor_in(state, name), name);
  } else if (!is_ratio(stored->format)) {
    dequantize(*stored, values.tensor(), std::nullopt, execution);
  } else if (name != kSecondMoment && state.find(kSecondMoment)) {
    dequantize(*stored, values.tensor(), decode(state, kSecondMoment, like, execution).tensor(), execution);
  } else {
    throw InvalidArgument(name + " is stored as a ratio, and there is no second moment to go with it");
  }
  return values;
}

bool is_stored_alike(const State& one, const State& other, const std::string& name) {
  const auto format_in = [&](const State& state) {
    if (!state.find(name)) return Format::kNone;
    const std::optional<Quantized> stored = quantized_in(state, name);
    return stored ? stored->format : Format::kFloat32;
  };
  const Format format = format_in(one);
  return format == format_in(other) && (!is_ratio(format) || is_stored_alike(one, other, kSecondMoment));
}

void convert_moment(const State& to, const State& from, const std::string& name, const Dims& weight_shape,
                    const Execution& execution) {
  if (is_stored_alike(to, from, name)) {
    for (const std::string& part : {name, name + kHeader}) {
      if (to.find(part)) copy_values(tensor_in(to, part), tensor_in(from, part), part);
    }
    return;
  }
  const std::optional<Quantized> stored = quantized_in(to, name);
  Tensor target = tensor_in(to, name);
  if (stored) target = {nullptr, DType::kFloat32, weight_shape, target.device, packed_strides(target, weight_shape)};
  const Floats values = decode(from, name, target, execution);
  if (!stored) {
    copy_values(target, values.tensor(), name);
  } else if (is_ratio(stored->format)) {
    // Against v before it is rounded, as in a step: that keeps the update, where keeping m could inflate it.
    quantize(values.tensor(), *stored, decode(from, kSecondMoment, target, execution).tensor(), std::nullopt,
             execution);
  } else {
    quantize(values.tensor(), *stored, std::nullopt, std::nullopt, execution);
  }
}

// Both widths hold a signed fraction of the weight's last place.
void convert_residual(const Tensor& to, const Tensor& from) {
  if (to.dtype == from.dtype) return copy_values(to, from, kResidual);
  const std::int64_t count = to.shape.product();
  if (to.dtype == DType::kInt8) {
    require_like(from, kResidual, DType::kInt16, to);
    const auto* wide = static_cast<const std::int16_t*>(from.data);
    std::transform(wide, wide + count, static_cast<std::int8_t*>(to.data),
                   [](std::int16_t x) { return static_cast<std::int8_t>(x >> 8); });
  } else {
    require_like(from, kResidual, DType::kInt8, to);
    const auto* thin = static_cast<const std::int8_t*>(from.data);
    std::transform(thin, thin + count, static_cast<std::int16_t*>(to.data),
                   [](std::int8_t x) { return static_cast<std::int16_t>(x * 256); });
  }
}

}  // namespace

std::vector<StateSpec> layout_for(const State& state, const Options& options, const Storage& storage, Tensor weight) {
  for (const StateSpec& spec : state.specs()) {
    if (!follows_weight(spec.name)) continue;
    if (spec.shape != weight.shape && spec.shape != code_shape(Format::kSigned4, weight.shape)) continue;
    weight.strides = spec.strides;
    break;
  }
  return describe_state(options, storage, weight);
}

std::vector<std::string> missing_moments(const std::vector<StateSpec>& wanted, const std::vector<StateSpec>& present) {
  std::vector<std::string> names;
  for (const StateSpec& spec : wanted) {
    const auto same = [&](const StateSpec& other) { return other.name == spec.name; };
    if (is_moment(spec.name) && std::none_of(present.begin(), present.end(), same)) names.push_back(spec.name);
  }
  return names;
}

State conform(State old, const std::vector<StateSpec>& specs, const Dims& weight_shape, const Execution& execution) {
  const std::int64_t steps = old.step_count(execution);
  if (steps < 0) throw InvalidArgument("the step count is " + std::to_string(steps));
  if (steps == 0) return State::initial(specs);
  if (old.lies_as(specs)) return old;

  State state = State::initial(specs);
  *static_cast<std::int64_t*>(tensor_in(state, "step").data) = steps;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const std::string& name = specs[i].name;
    const std::optional<Tensor> source = old.find(name);
    if (!source || name == "step") continue;
    if (name == kResidual) {
      convert_residual(state.tensors()[i], *source);
    } else if (is_moment(name)) {
      convert_moment(state, old, name, weight_shape, execution);
    }
  }
  return state;
}

}  // namespace leanstep::owning
