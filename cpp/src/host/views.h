// Questions about a Tensor's memory, and the checks that make it safe to hand to a kernel.
#pragma once

#include <string>

#include "leanstep/tensor.h"

namespace leanstep {

std::string to_string(const Dims& dims);
std::string to_string(Device device);

Dims row_major_strides(const Dims& shape);
// Strides without gaps for `shape`, with dimension 0 outermost and the other dimensions in the tensor's order.
Dims packed_strides(const Tensor& tensor, const Dims& shape);
// Whether the tensor has these strides wherever they matter. Empty `strides` mean row-major.
bool lies_as(const Tensor& tensor, const Dims& strides);
// Whether the elements fill one stretch of memory, in any order.
bool is_dense(const Tensor& tensor);
// False guarantees that no two elements share an address.
bool may_overlap(const Tensor& tensor);

// What a tensor is called in a message, such as {"the state ", "exp_avg", "_header"}.
struct Label {
  const char* prefix;
  const char* name = "";
  const char* suffix = "";

  std::string text() const { return std::string(prefix) + name + suffix; }
};

// Throws unless the tensor has this dtype, shape and device, and usable memory. `remedy` ends the message.
void require(const Tensor& tensor, const Label& label, DType dtype, const Dims& shape, Device device,
             const char* remedy);
void require_strides(const Tensor& tensor, const Label& label, const Dims& strides, const char* remedy);

}  // namespace leanstep
