#include "launch.h"

#include <memory>
#include <string>
#include <utility>

#include "batch.h"
#include "leanstep/errors.h"
#include "runtime_calls.h"

namespace leanstep {

std::string cuda_architectures() { return LEANSTEP_CUDA_ARCHITECTURES; }

namespace cuda {
namespace {

template <int... kPart>
Kernel find_in_parts(KernelKey key, std::integer_sequence<int, kPart...> /*parts*/) {
  for (const Kernel kernel : {find_kernel<kPart>(key.number())...}) {
    if (kernel != nullptr) return kernel;
  }
  throw Error("no CUDA kernel has the number " + std::to_string(key.number()));
}

Kernel find(KernelKey key) { return find_in_parts(key, std::make_integer_sequence<int, kParts>{}); }

// Makes a device current while in scope.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device), previous_(current_device()) {
    if (device_ != previous_) set_device(device_);
  }
  ~OnDevice() {
    if (device_ != previous_) restore_device(previous_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int device_;
  int previous_;
};

}  // namespace

void launch(KernelKey key, const Context& context, const std::vector<Job>& jobs, int device, void* stream) {
  constexpr int64_t kMostGroups = (int64_t{1} << 29) - 1;  // so that unit numbers fit 31 bits
  const Kernel kernel = find(key);
  const OnDevice on_device(device);
  const auto batch = std::make_unique<Batch>();
  batch->context = context;
  int64_t groups = 0;
  const auto flush = [&] {
    if (groups > 0) enqueue(kernel, static_cast<unsigned>(groups), *batch, stream);
    batch->count = 0;
    groups = 0;
  };

  for (const Job& job : jobs) {
    const int64_t own_groups = divide_up(job.units, kWarpsPerGroup);
    if (own_groups == 0) continue;
    if (own_groups > kMostGroups) throw Unsupported("a tensor is too large for one CUDA launch: split it");
    if (batch->count == Batch::kCapacity || groups + own_groups > kMostGroups) flush();
    batch->first_group[batch->count] = static_cast<uint32_t>(groups);
    batch->units[batch->count] = static_cast<uint32_t>(job.units);
    batch->works[batch->count] = *job.work;
    ++batch->count;
    groups += own_groups;
  }
  flush();
}

void require_device(int device) {
  thread_local uint64_t checked = 0;
  const uint64_t bit = device >= 0 && device < 64 ? uint64_t{1} << static_cast<unsigned>(device) : 0;
  if ((checked & bit) != 0) return;

  const int capability = compute_capability(device);
  const std::string card = "cuda:" + std::to_string(device) + " has compute capability " +
                           std::to_string(capability / 10) + "." + std::to_string(capability % 10);
  if (capability < 80) {
    throw Unsupported(
        card + ", and leanstep needs 8.0 (Ampere) or later. Use a newer card, or keep these parameters on the CPU");
  }
  const OnDevice on_device(device);
  const std::string problem = why_not_runnable(find({KernelKey::Kind::kTotal}));
  if (!problem.empty()) {
    throw Unsupported(card + ", and cannot run the kernels of this build, which are for " + cuda_architectures() +
                      " (" + problem + "). Reinstall leanstep with CUDAARCHS=" + std::to_string(capability) + " set");
  }
  checked |= bit;
}

}  // namespace cuda
}  // namespace leanstep
