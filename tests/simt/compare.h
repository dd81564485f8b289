// Compares what two back ends left in memory.
#pragma once

#include <string>
#include <vector>

#include "emulator.h"

namespace leanstep::simt {

struct Contents {
  std::string name;
  DType dtype;
  Bytes bytes;
  bool by_row = false;  // shards each hold a part
};
using Snapshot = std::vector<Contents>;

enum class Match : std::uint8_t {
  kExact,
  // For results that depend on a sum of floats, which the back ends add in different orders. Floats may differ by 2e-6
  // of their buffer's largest, and codes by 1. One element in 1,000 may differ by more, having seen a code tip over.
  kRounding,
};

// Adds a test failure for each buffer that does not match.
void expect_match(const Snapshot& found, const Snapshot& wanted, Match match);

// Without a fused multiply-add the CPU kernels round differently, and are no oracle for bits.
bool cpu_has_fma();

template <class T>
T element(const Bytes& bytes, std::size_t index) {
  T value;
  std::memcpy(&value, &bytes.at(index * sizeof(T)), sizeof(T));
  return value;
}

// Of the buffer with this name.
const Bytes& bytes_of(const Snapshot& snapshot, const std::string& name);

}  // namespace leanstep::simt
