// One parameter's state tensors, in one allocation.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "leanstep/state.h"
#include "owning/buffer.h"

namespace leanstep::owning {

std::size_t bytes_of(DType dtype, const Dims& shape);

class State {
 public:
  // The contents are not initialised.
  State(std::vector<StateSpec> specs, Device device);
  // On the CPU, as before a first step.
  static State initial(std::vector<StateSpec> specs);

  const std::vector<StateSpec>& specs() const { return specs_; }
  const std::vector<Tensor>& tensors() const { return tensors_; }
  std::optional<Tensor> find(const std::string& name) const;
  Device device() const { return buffer_.device(); }
  std::int64_t step_count(const Execution& execution) const;

  // Whether the tensors have these names, dtypes, shapes and strides, in this order.
  bool lies_as(const std::vector<StateSpec>& specs) const;
  // `other` lies as this one does, and one of the two is on the CPU.
  void copy_from(const State& other, const Execution& execution);
  State copied_to(Device device, const Execution& execution) const;

 private:
  std::vector<StateSpec> specs_;
  std::vector<Tensor> tensors_;
  Buffer buffer_;
};

}  // namespace leanstep::owning
