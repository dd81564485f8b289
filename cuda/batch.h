// The parameters of one kernel launch. They are passed by value, because gradients move between steps and a copy to
// the device would need a buffer that outlives the call.
#pragma once

#include "kernels/work.h"

namespace leanstep::cuda {

inline constexpr int kWarpsPerGroup = 4;  // a group is a CUDA thread block; all its warps work on one tensor
inline constexpr int kThreadsPerGroup = 32 * kWarpsPerGroup;

struct Batch {
  static constexpr int kCapacity = 128;

  Context context;
  int32_t count;
  uint32_t first_group[kCapacity];
  uint32_t units[kCapacity];
  Work works[kCapacity];
};
static_assert(sizeof(Batch) <= 32764, "the limit on kernel parameters, from CUDA 12.1 on");

using Kernel = void (*)(Batch);

// kernels.cu is compiled in this many parts, which build in parallel.
inline constexpr int kParts = 4;
template <int kPart>
Kernel find_kernel(uint32_t number);

}  // namespace leanstep::cuda
