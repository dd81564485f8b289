#include "host/dispatch.h"

#include "cpu/driver.h"
#include "launch.h"

namespace leanstep {

const char* version() { return LEANSTEP_VERSION; }

void require_device(Device device) {
  if (device.type == Device::Type::kCuda) {
    cuda::require_device(device.index);
  } else if (device.type != Device::Type::kCpu) {
    throw Unsupported("leanstep has no kernels for this device. Move the tensor to the CPU or to a CUDA GPU");
  }
}

void launch(KernelKey key, const Context& context, const std::vector<Job>& jobs, Device device,
            const Execution& execution) {
  if (device.type == Device::Type::kCuda) {
    cuda::launch(key, context, jobs, device.index, execution.stream);
  } else {
    cpu::launch(key, context, jobs, execution.threads);
  }
}

void cut_into_blocks(Work& work, Rows rows) {
  work.elements = rows.count * rows.length;
  work.row_length = rows.length;
  work.row_blocks = divide_up(rows.length, kBlockSize);
  work.blocks = rows.count * work.row_blocks;
  work.units = divide_up(work.blocks, kUnitBlocks);
}

void note_alignment(Work& work) {
  std::uintptr_t addresses = 0;
  for (const void* buffer : std::initializer_list<const void*>{work.weight, work.grad, work.residual, work.first.values,
                                                               work.second.values, work.third.values}) {
    addresses |= reinterpret_cast<std::uintptr_t>(buffer);
  }
  // A lane loads at most 8 values, and at most 16 bytes, at a time.
  const bool rows_aligned = work.row_length % 8 == 0 && work.spare_nibbles % 8 == 0;
  work.aligned = addresses % 16 == 0 && (work.row_length == work.elements || rows_aligned);
}

}  // namespace leanstep
