// Device memory, for the owning optimizer. A build without CUDA links memory_no_cuda.cpp.
#pragma once

#include <cstddef>

namespace leanstep::cuda {

// These throw DeviceError, and leave the thread's current device as it was.
void* allocate(std::size_t bytes, int device);
// In either direction. It runs after the work on `stream`, and is complete on return.
void copy(void* to, const void* from, std::size_t bytes, int device, void* stream);
// Only enqueues.
void zero(void* data, std::size_t bytes, int device, void* stream);
bool is_capturing(int device, void* stream);

// Waits for the work that may still use the memory.
void release(void* data, int device) noexcept;

}  // namespace leanstep::cuda
