// The maps between fp32 and 16-bit weights, with or without a residual.
//
// Both formats go through a fixed-point magnitude: the weight's 15 bits, followed by the bits that rounding drops. A
// residual is those dropped bits as a signed fraction of one unit in the last place, so it can never move a weight
// that was overwritten after it was stored.
#pragma once

#include "base/lanes.h"

namespace leanstep {

// bfloat16 without a residual: the top half of a float.
struct PlainBFloat16 {
  template <class Ints>
  static LEANSTEP_INLINE auto decode(Ints code) {
    return as_float(mul_add(code, 1 << 16, 0));
  }

  // `noise` is uniform over [0, 2^16). The result is sign-extended.
  template <class Floats, class Ints>
  static LEANSTEP_INLINE Ints encode(Floats x, Ints noise) {
    return (as_bits(x) + noise) >> 16;
  }
};

struct HalfMap {
  static constexpr float kSmallestNormalHalf = 0x1p-14F;
  static constexpr int32_t kExponentBias = 112 * kOctave;  // float32's, less float16's
  static constexpr int32_t kSignBit = -0x8000;

  bool ieee;          // float16; otherwise bfloat16
  int residual_bits;  // 0, 8 or 16

  LEANSTEP_INLINE int dropped_bits() const { return ieee ? 13 : 16; }
  LEANSTEP_INLINE int32_t infinity() const { return ieee ? 0x7c00 : 0x7f80; }
  LEANSTEP_INLINE float largest() const { return ieee ? 65504.0F : 0x1.fep127F; }

  // `code` is sign-extended.
  template <class Ints>
  LEANSTEP_INLINE auto decode(Ints code, Ints residual) const {
    const Ints level = code & 0x7fff;
    const Ints fraction = (residual * (1 << (16 - residual_bits))) >> (16 - dropped_bits());
    const Ints fixed = greater((level << dropped_bits()) + fraction, 0);
    auto value = as_float(fixed);
    if (ieee) {
      value = select(fixed < kOctave, as_float(fixed + (kExponentBias + kOctave)) - kSmallestNormalHalf,
                     as_float(fixed + kExponentBias));
    }
    value = select(level < infinity(), value, as_float((level << dropped_bits()) | 0x7f800000));
    return with_sign(value, as_float(code));
  }

  // `x` is at most largest(), or is a non-finite value that decode returned.
  template <class Floats, class Ints>
  LEANSTEP_INLINE void encode(Floats x, Ints noise, Ints& code, Ints& residual) const {
    const Floats size = lesser(magnitude(x), largest());
    Ints fixed = as_bits(size);
    if (ieee) {
      fixed = select(size < kSmallestNormalHalf, as_bits(size + kSmallestNormalHalf) - (kExponentBias + kOctave),
                     fixed - kExponentBias);
    }
    const int lost_bits = greater(dropped_bits() - residual_bits, 0);
    fixed = (fixed + (noise >> (16 - lost_bits))) & -(1 << lost_bits);
    const Ints level = (fixed + (1 << (dropped_bits() - 1))) >> dropped_bits();
    residual = ((fixed - (level << dropped_bits())) * (1 << (16 - dropped_bits()))) >> (16 - residual_bits);
    const Ints unchanged = ((as_bits(x) >> dropped_bits()) & 0x7fff) | infinity();
    code = select(is_finite(x), level, unchanged) | ((as_bits(x) >> 16) & kSignBit);
  }
};

}  // namespace leanstep
