// Codes of four bits. Two neighbours share a byte, the first in its low half.
#pragma once

#include <type_traits>

#include "base/lanes.h"

namespace leanstep {

template <bool kIsSigned>
struct Nibbles {
  static constexpr int32_t kLowest = kIsSigned ? -8 : 0;
  static constexpr int32_t kHighest = kLowest + 15;
  using Byte = std::conditional_t<kIsSigned, std::int8_t, std::uint8_t>;  // holds one code, unpacked

  std::uint8_t pair;
};
using Int4 = Nibbles<true>;
using UInt4 = Nibbles<false>;

template <class Code>
inline constexpr int kCodeBits = 8 * sizeof(Code);
template <bool kIsSigned>
inline constexpr int kCodeBits<Nibbles<kIsSigned>> = 4;

}  // namespace leanstep
