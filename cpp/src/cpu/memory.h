// Loads and stores of vectors. Narrow integers widen as they load, and saturate as they are stored.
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
  constexpr int kMiddleSwapped = 0b11011000;  // packing interleaves the halves of the two
  const __m256i shorts = kSigned || sizeof(Narrow) == 1 ? _mm256_packs_epi32(RawWords(first.v), RawWords(second.v))
                                                        : _mm256_packus_epi32(RawWords(first.v), RawWords(second.v));
  if constexpr (sizeof(Narrow) == 1) {
    const __m128i low = _mm256_castsi256_si128(shorts);
    const __m128i high = _mm256_extracti128_si256(shorts, 1);
    const __m128i bytes = kSigned ? _mm_packs_epi16(low, high) : _mm_packus_epi16(low, high);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm_shuffle_epi32(bytes, kMiddleSwapped));
  } else {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(shorts, kMiddleSwapped));
  }
#else
  const auto narrowed = [](Ints x) LEANSTEP_LAMBDA {
#if LEANSTEP_WIDTH == 16
    const auto words = RawWords(kSigned || !kMayBeNegative ? x.v : greater(x, 0).v);
    if constexpr (sizeof(Narrow) == 1) {
      return kSigned ? _mm512_cvtsepi32_epi8(words) : _mm512_cvtusepi32_epi8(words);
    } else {
      return kSigned ? _mm512_cvtsepi32_epi16(words) : _mm512_cvtusepi32_epi16(words);
    }
#else
    constexpr int32_t kLevels = 1 << (8 * sizeof(Narrow));
    constexpr int32_t kLowest = kSigned ? -kLevels / 2 : 0;
    return __builtin_convertvector(lesser(greater(x, kLowest), kLowest + kLevels - 1).v, Raw<Narrow>);
#endif
  };
  const auto low = narrowed(first);
  const auto high = narrowed(second);
  memcpy(to, &low, sizeof(low));
  memcpy(to + kWidth, &high, sizeof(high));
#endif
}

}  // namespace leanstep::LEANSTEP_ISA
