#include "owning/state.h"

#include <algorithm>
#include <utility>

#include "host/views.h"
#include "leanstep/errors.h"

namespace leanstep::owning {
namespace {

std::size_t padded_bytes(const StateSpec& spec) {
  return (bytes_of(spec.dtype, spec.shape) + Buffer::kAlignment - 1) / Buffer::kAlignment * Buffer::kAlignment;
}

template <class T>
void fill_as(const Tensor& tensor, double value) {
  std::fill_n(static_cast<T*>(tensor.data), tensor.shape.product(), static_cast<T>(value));
}

void fill(const Tensor& tensor, double value) {
  switch (tensor.dtype) {
    case DType::kFloat32: return fill_as<float>(tensor, value);
    case DType::kInt8: return fill_as<std::int8_t>(tensor, value);
    case DType::kUInt8: return fill_as<std::uint8_t>(tensor, value);
    case DType::kInt16: return fill_as<std::int16_t>(tensor, value);
    case DType::kInt32: return fill_as<std::int32_t>(tensor, value);
    case DType::kInt64: return fill_as<std::int64_t>(tensor, value);
    default: throw Error(std::string("no state tensor is ") + name_of(tensor.dtype));
  }
}

}  // namespace

std::size_t bytes_of(DType dtype, const Dims& shape) {
  return static_cast<std::size_t>(shape.product()) * size_of(dtype);
}

State::State(std::vector<StateSpec> specs, Device device) : specs_(std::move(specs)) {
  std::size_t bytes = 0;
  for (const StateSpec& spec : specs_) bytes += padded_bytes(spec);
  buffer_ = Buffer(bytes, device);
  char* next = buffer_.data();
  for (const StateSpec& spec : specs_) {
    tensors_.push_back({next, spec.dtype, spec.shape, device, spec.strides});
    next += padded_bytes(spec);
  }
}

State State::initial(std::vector<StateSpec> specs) {
  State state(std::move(specs), Device::cpu());
  for (std::size_t i = 0; i < state.specs_.size(); ++i) fill(state.tensors_[i], state.specs_[i].fill);
  return state;
}

std::optional<Tensor> State::find(const std::string& name) const {
  for (std::size_t i = 0; i < specs_.size(); ++i) {
    if (specs_[i].name == name) return tensors_[i];
  }
  return std::nullopt;
}

std::int64_t State::step_count(const Execution& execution) const {
  const std::optional<Tensor> step = find("step");
  if (!step) throw InvalidArgument("the state lacks step");
  require(*step, {"the state step"}, DType::kInt64, {}, device(), "It has to be one integer");
  return fetch<std::int64_t>(step->data, device(), execution);
}

bool State::lies_as(const std::vector<StateSpec>& specs) const {
  if (specs.size() != specs_.size()) return false;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const StateSpec& own = specs_[i];
    if (own.name != specs[i].name || own.dtype != specs[i].dtype || own.shape != specs[i].shape) return false;
    if (!leanstep::lies_as(tensors_[i], specs[i].strides)) return false;
  }
  return true;
}

void State::copy_from(const State& other, const Execution& execution) {
  const Device far = device() == Device::cpu() ? other.device() : device();
  copy_bytes(buffer_.data(), other.buffer_.data(), buffer_.bytes(), far, execution);
}

State State::copied_to(Device device, const Execution& execution) const {
  State copy(specs_, device);
  copy.copy_from(*this, execution);
  return copy;
}

}  // namespace leanstep::owning
