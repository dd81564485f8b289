// Where a call runs, and what this build can run on.
#pragma once

#include <string>
#include <vector>

#include "leanstep/tensor.h"

namespace leanstep {

struct Execution {
  void* stream = nullptr;  // a cudaStream_t; calls only enqueue work on it
  int threads = 0;         // CPU threads; 0 takes OpenMP's default. Results do not depend on it.
};

const char* version();

// The instruction set of the CPU kernels: "avx512", "avx2", "neon" or "baseline". It is the best that the processor
// has, unless the environment variable LEANSTEP_CPU names another when the first kernel runs.
std::string cpu_instruction_set();
// All that this build and processor can run, best first.
std::vector<std::string> cpu_instruction_sets();

// The architectures compiled in, as CMake spells them ("80-real,90"); empty in a build without CUDA.
std::string cuda_architectures();

// Throws Unsupported, with the remedy, unless this build has kernels that run on `device`.
void require_device(Device device);

}  // namespace leanstep
