// The GPU's team: one warp, in which each lane holds 8 of a block's values in registers. It needs no shared memory and
// no barrier.
#pragma once

#include <type_traits>

#include "kernels/work.h"
#include "nibbles.h"

namespace leanstep::cuda {

// A lane's values come in runs of kRun neighbours, so that each load of a warp covers one stretch of memory.
template <int kRun>
class Team {
 public:
  using Floats = float;
  using Ints = int32_t;
  static constexpr int kSize = 32;
  static constexpr int kSlots = kBlockSize / kSize;
  static constexpr bool kNeedsWholeBlocks = true;

  LEANSTEP_INLINE explicit Team(int lane) : lane_(lane) {}

  LEANSTEP_INLINE int rank() const { return lane_; }
  static LEANSTEP_INLINE int slots(const Block& /*block*/) { return kSlots; }

  template <class Visit>
  static LEANSTEP_INLINE void for_each_slot(const Block& /*block*/, Visit visit) {
    LEANSTEP_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) visit(slot);
  }

  // Takes each slot through four stages. The compiler interleaves them.
  template <bool kDeep, class A, class B, class C, class D>
  static LEANSTEP_INLINE void pipeline(const Block& block, A a, B b, C c, D d) {
    for_each_slot(block, [&](int slot) {
      auto x = a(slot);
      b(x);
      c(slot, x);
      d(slot, x);
    });
  }

  static LEANSTEP_INLINE bool all(bool holds) { return __reduce_min_sync(kAllLanes, holds ? 1 : 0) != 0; }

  // Returns x, in a way that stops the compiler from computing it again at each use to save a register.
  LEANSTEP_INLINE float keep(float x) const { return __shfl_xor_sync(kAllLanes, x, 0); }

  // kStep times each value's index in the block.
  template <int32_t kStep>
  LEANSTEP_INLINE int32_t ramp(int slot) const {
    return lane_ * (kRun * kStep) + from_lane_start(slot) * kStep;
  }

  static LEANSTEP_INLINE int32_t max(int32_t x) { return __reduce_max_sync(kAllLanes, x); }
  static LEANSTEP_INLINE int32_t min(int32_t x) { return __reduce_min_sync(kAllLanes, x); }
  static LEANSTEP_INLINE int32_t sum(int32_t x) { return __reduce_add_sync(kAllLanes, x); }

  // Every lane gets the same bits, because each addition's operands are only swapped.
  template <class Real>
  static LEANSTEP_INLINE Real sum(Real x) {
    LEANSTEP_UNROLL
    for (int distance = kSize / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
    return x;
  }

  static LEANSTEP_INLINE void atomic_add(int64_t* counter, int64_t count) {
    atomicAdd(reinterpret_cast<unsigned long long*>(counter), static_cast<unsigned long long>(count));
  }
  static LEANSTEP_INLINE void atomic_set_if_zero(int64_t* counter, int64_t value) {
    atomicCAS(reinterpret_cast<unsigned long long*>(counter), 0ULL, static_cast<unsigned long long>(value));
  }

 private:
  static constexpr unsigned kAllLanes = 0xffffffffU;
  static constexpr int kRuns = kSlots / kRun;

  static LEANSTEP_INLINE int from_lane_start(int slot) { return slot / kRun * (kSize * kRun) + slot % kRun; }

  template <class T>
  using Lane = std::conditional_t<std::is_same_v<T, float>, float, int32_t>;

  // One run as it lies in memory. Its alignment turns a copy into vector loads or stores.
  template <class T>
  struct alignas(kRun * sizeof(T) < 16 ? kRun * sizeof(T) : 16) Packed {
    static constexpr int kPerWord = 4 / sizeof(T);
    static constexpr int kBits = 8 * sizeof(T);
    static constexpr uint32_t kMask = 0xffffffffU >> (32 - kBits);
    uint32_t words[kRun / kPerWord];

    LEANSTEP_INLINE Lane<T> get(int i) const {
      if constexpr (std::is_same_v<T, float>) {
        return read_as<float>(words[i]);
      } else {
        return static_cast<T>(words[i / kPerWord] >> (i % kPerWord * kBits));
      }
    }

    // Into a place that holds zeros.
    LEANSTEP_INLINE void put(int i, T x) {
      if constexpr (std::is_same_v<T, float>) {
        words[i] = read_as<uint32_t>(x);
      } else {
        words[i / kPerWord] |= (static_cast<uint32_t>(int32_t{x}) & kMask) << (i % kPerWord * kBits);
      }
    }
  };

  // Saturates neighbouring values to T and packs them into one word, the first lowest.
  template <class T>
  static LEANSTEP_INLINE uint32_t pack(const Lane<T>* x) {
    uint32_t word = 0;
    if constexpr (std::is_same_v<T, float>) {
      word = read_as<uint32_t>(x[0]);
#ifdef __CUDA_ARCH__
    } else if constexpr (std::is_same_v<T, std::int8_t>) {
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(word) : "r"(x[3]), "r"(x[2]));
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(x[1]), "r"(x[0]));
    } else if constexpr (std::is_same_v<T, std::uint8_t>) {
      asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(word) : "r"(x[3]), "r"(x[2]));
      asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(x[1]), "r"(x[0]));
    } else if constexpr (std::is_same_v<T, std::int16_t>) {
      asm("cvt.pack.sat.s16.s32 %0, %1, %2;" : "=r"(word) : "r"(x[1]), "r"(x[0]));
    } else if constexpr (std::is_same_v<T, std::uint16_t>) {
      asm("cvt.pack.sat.u16.s32 %0, %1, %2;" : "=r"(word) : "r"(x[1]), "r"(x[0]));
#endif
    } else {
      constexpr int32_t kLowest = std::is_signed_v<T> ? -(1 << (Packed<T>::kBits - 1)) : 0;
      constexpr int32_t kHighest = kLowest + static_cast<int32_t>(Packed<T>::kMask);
      for (int i = 0; i < Packed<T>::kPerWord; ++i) {
        word |= (static_cast<uint32_t>(lesser(greater(x[i], kLowest), kHighest)) & Packed<T>::kMask)
                << (i * Packed<T>::kBits);
      }
    }
    return word;
  }

  // A block's values, followed by zeros. They stay packed until they are used, so that construction does not wait for
  // its loads.
  template <class T>
  class PlainReader {
   public:
    LEANSTEP_INLINE PlainReader(Team& team, const T* data, const Block& block) {
      const int64_t start = block.start + team.lane_ * kRun;
      if (block.whole) {
        LEANSTEP_UNROLL
        for (int run = 0; run < kRuns; ++run) {
          runs_[run] = *reinterpret_cast<const Packed<T>*>(data + start + from_lane_start(run * kRun));
        }
        return;
      }
      mark<Detour::kRare>();
      LEANSTEP_UNROLL
      for (int run = 0; run < kRuns; ++run) runs_[run] = {};
      LEANSTEP_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (team.template ramp<1>(slot) < block.count)
          runs_[slot / kRun].put(slot % kRun, data[start + from_lane_start(slot)]);
      }
    }

    LEANSTEP_INLINE Lane<T> operator[](int slot) const { return runs_[slot / kRun].get(slot % kRun); }

   private:
    Packed<T> runs_[kRuns];
  };

  template <class T>
  class PlainWriter {
   public:
    LEANSTEP_INLINE PlainWriter(Team& /*team*/, T* data, const Block& /*block*/) : data_(data) {}
    template <bool kMayBeNegative = true>
    LEANSTEP_INLINE void set(int slot, Lane<T> x) {
      values_[slot] = x;
    }

    LEANSTEP_INLINE void flush(Team& team, const Block& block) {
      const int64_t start = block.start + team.lane_ * kRun;
      Packed<T> runs[kRuns];
      LEANSTEP_UNROLL
      for (int slot = 0; slot < kSlots; slot += Packed<T>::kPerWord) {
        runs[slot / kRun].words[slot % kRun / Packed<T>::kPerWord] = pack<T>(values_ + slot);
      }
      if (block.whole) {
        LEANSTEP_UNROLL
        for (int run = 0; run < kRuns; ++run) {
          *reinterpret_cast<Packed<T>*>(data_ + start + from_lane_start(run * kRun)) = runs[run];
        }
        return;
      }
      mark<Detour::kRare>();
      LEANSTEP_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (team.template ramp<1>(slot) < block.count) {
          data_[start + from_lane_start(slot)] = static_cast<T>(runs[slot / kRun].get(slot % kRun));
        }
      }
    }

   private:
    T* data_;
    Lane<T> values_[kSlots];
  };

 public:
  template <class T>
  using Reader = std::conditional_t<kCodeBits<T> == 4, NibbleReader<Team, kRun, T>, PlainReader<T>>;
  template <class T>
  using Writer = std::conditional_t<kCodeBits<T> == 4, NibbleWriter<Team, kRun, T>, PlainWriter<T>>;

  // One float for each value of a block.
  class Array {
   public:
    LEANSTEP_INLINE explicit Array(Team& /*team*/) {}
    LEANSTEP_INLINE float operator[](int slot) const { return values_[slot]; }
    LEANSTEP_INLINE void set(int slot, float x) { values_[slot] = x; }

    // Sets each value to lookup(its index in the block).
    template <class Lookup>
    LEANSTEP_INLINE void gather(Team& team, const Block& block, const Lookup& lookup) {
      LEANSTEP_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        const int index = team.template ramp<1>(slot);
        values_[slot] = index < block.count ? lookup(index) : 0;
      }
    }

   private:
    float values_[kSlots];
  };

 private:
  int lane_;
};

}  // namespace leanstep::cuda
