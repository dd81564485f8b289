// Loads and stores of one vector. Narrow integers widen as they load, and saturate as they are stored.
#pragma once

#include "cpu/vector.h"

namespace leanstep::LEANSTEP_ISA {

template <class To>
LEANSTEP_INLINE To load_raw(const void* from) {
  To to;
  memcpy(&to, from, sizeof(to));
  return to;
}

// The address may lie beyond the buffer, so it is computed as an integer. A prefetch never faults.
LEANSTEP_INLINE void prefetch(const void* from, std::uintptr_t bytes_on) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + bytes_on));
}

LEANSTEP_INLINE Floats load(const float* from) { return load_raw<Raw<float>>(from); }
LEANSTEP_INLINE Ints load(const int32_t* from) { return load_raw<Raw<int32_t>>(from); }
LEANSTEP_INLINE void store(float* to, Floats x) { memcpy(to, &x.v, sizeof(x.v)); }

template <class Narrow>
LEANSTEP_INLINE Ints load(const Narrow* from) {
#if LEANSTEP_WIDTH == 4
  return __builtin_convertvector(load_raw<Raw<Narrow>>(from), Raw<int32_t>);
#else
  if constexpr (sizeof(Narrow) == 1) {
    const __m128i bytes = kWidth == 16 ? _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)) : _mm_loadu_si64(from);
    return Raw<int32_t>(std::is_signed_v<Narrow> ? LEANSTEP_X86(cvtepi8_epi32)(bytes)
                                                 : LEANSTEP_X86(cvtepu8_epi32)(bytes));
  } else {
    const auto pairs = load_raw<Raw<long long, kWidth / 4>>(from);
    return Raw<int32_t>(std::is_signed_v<Narrow> ? LEANSTEP_X86(cvtepi16_epi32)(pairs)
                                                 : LEANSTEP_X86(cvtepu16_epi32)(pairs));
  }
#endif
}

// Two vectors, one after the other.
template <bool kMayBeNegative, class Narrow>
LEANSTEP_INLINE void store(Narrow* to, Ints first, Ints second) {
  constexpr bool kSigned = std::is_signed_v<Narrow>;
#if LEANSTEP_WIDTH == 8
  const auto shorts = [](Ints x) LEANSTEP_LAMBDA {
    const __m128i low = _mm256_castsi256_si128(RawWords(x.v));
    const __m128i high = _mm256_extracti128_si256(RawWords(x.v), 1);
    return kSigned || sizeof(Narrow) == 1 ? _mm_packs_epi32(low, high) : _mm_packus_epi32(low, high);
  };
  const __m128i a = shorts(first);
  const __m128i b = shorts(second);
  auto* const halves = reinterpret_cast<__m128i*>(to);
  if constexpr (sizeof(Narrow) == 1) {
    _mm_storeu_si128(halves, kSigned ? _mm_packs_epi16(a, b) : _mm_packus_epi16(a, b));
  } else {
    _mm_storeu_si128(halves, a);
    _mm_storeu_si128(halves + 1, b);
  }
#else
  const auto store_one = [](Narrow* at, Ints x) LEANSTEP_LAMBDA {
#if LEANSTEP_WIDTH == 16
    const auto words = RawWords(kSigned || !kMayBeNegative ? x.v : greater(x, 0).v);
    if constexpr (sizeof(Narrow) == 1) {
      const __m128i packed = kSigned ? _mm512_cvtsepi32_epi8(words) : _mm512_cvtusepi32_epi8(words);
      memcpy(at, &packed, sizeof(packed));
    } else {
      const __m256i packed = kSigned ? _mm512_cvtsepi32_epi16(words) : _mm512_cvtusepi32_epi16(words);
      memcpy(at, &packed, sizeof(packed));
    }
#else
    constexpr int32_t kLevels = 1 << (8 * sizeof(Narrow));
    constexpr int32_t kLowest = kSigned ? -kLevels / 2 : 0;
    const auto packed = __builtin_convertvector(lesser(greater(x, kLowest), kLowest + kLevels - 1).v, Raw<Narrow>);
    memcpy(at, &packed, sizeof(packed));
#endif
  };
  store_one(to, first);
  store_one(to + kWidth, second);
#endif
}

}  // namespace leanstep::LEANSTEP_ISA
