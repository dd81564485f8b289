#include "compare.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

namespace leanstep::simt {
namespace {

// 16-bit weights count as codes.
double number(const Contents& contents, std::size_t index) {
  switch (contents.dtype) {
    case DType::kFloat32: return element<float>(contents.bytes, index);
    case DType::kFloat64: return element<double>(contents.bytes, index);
    case DType::kUInt8: return element<std::uint8_t>(contents.bytes, index);
    case DType::kInt8: return element<std::int8_t>(contents.bytes, index);
    case DType::kInt32: return element<std::int32_t>(contents.bytes, index);
    case DType::kInt64: return static_cast<double>(element<std::int64_t>(contents.bytes, index));
    default: return element<std::int16_t>(contents.bytes, index);
  }
}

double rounding_error(const Contents& contents, std::size_t count) {
  if (contents.dtype == DType::kInt64) return 0;   // counters
  if (contents.dtype == DType::kInt32) return 32;  // headers hold the bits of floats
  if (contents.dtype != DType::kFloat32 && contents.dtype != DType::kFloat64) return 1;
  double largest = 0;
  for (std::size_t i = 0; i < count; ++i) {
    if (std::isfinite(number(contents, i))) largest = std::max(largest, std::abs(number(contents, i)));
  }
  return 2e-6 * largest;
}

void expect_match(const Contents& found, const Contents& wanted, Match match) {
  ASSERT_EQ(found.name, wanted.name);
  ASSERT_EQ(found.bytes.size(), wanted.bytes.size()) << wanted.name;
  if (found.bytes == wanted.bytes) return;
  const std::size_t width = size_of(wanted.dtype);
  const std::size_t count = wanted.bytes.size() / width;
  const double tolerance = rounding_error(wanted, count);
  std::vector<std::size_t> different;
  for (std::size_t i = 0; i < count; ++i) {
    if (std::memcmp(&found.bytes[i * width], &wanted.bytes[i * width], width) == 0) continue;
    if (match == Match::kRounding && std::abs(number(found, i) - number(wanted, i)) <= tolerance) continue;
    different.push_back(i);
  }
  if (different.size() <= (match == Match::kRounding ? count / 1000 : 0)) return;
  ADD_FAILURE() << wanted.name << " differs in " << different.size() << " of " << count << " elements. Element "
                << different[0] << " is " << number(found, different[0]) << " instead of "
                << number(wanted, different[0]);
}

}  // namespace

void expect_match(const Snapshot& found, const Snapshot& wanted, Match match) {
  ASSERT_EQ(found.size(), wanted.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) expect_match(found[i], wanted[i], match);
}

bool cpu_has_fma() { return cpu_instruction_set() != "baseline"; }

const Bytes& bytes_of(const Snapshot& snapshot, const std::string& name) {
  for (const Contents& contents : snapshot) {
    if (contents.name == name) return contents.bytes;
  }
  throw std::out_of_range("no buffer is named " + name);
}

}  // namespace leanstep::simt
