// Runs kernels on CPU threads.
#pragma once

#include <vector>

#include "kernels/work.h"

namespace leanstep::cpu {

// Runs units [begin, end) of one tensor.
using Kernel = void (*)(const Context& context, const Work& work, int64_t begin, int64_t end);

void launch(KernelKey key, const Context& context, const std::vector<Job>& jobs, int threads);

}  // namespace leanstep::cpu
