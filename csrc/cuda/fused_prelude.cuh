// What rendered programs are built from. Only NVRTC compiles this file, after the
// rendered source has defined kThreads, the size of a block.
#pragma once

#include "core/fold.h"
#include "cuda/fused_abi.h"
#include "cuda/pack.cuh"

namespace ortweld::cuda {

#define EACH(j) _Pragma("unroll") for (int j = 0; j < kLength; ++j)

template <int kInputs>
struct Walk {
  Space space;
  int64_t strides[kInputs][kMaxRank];
};

// A value that is the same for every element.
template <class T>
struct Uniform {
  T value;
  ORTWELD_INLINE T operator[](int) const { return value; }
};

// A thread's kLength elements of one pass. Past the end they read as 0 and are not stored.
// Unless kStrided, each input is either dense or a single element.
template <int kLength, bool kStrided, int kInputs>
struct Cursor {
  const Walk<kInputs>& walk;
  int64_t first;
  int64_t offsets[kInputs];

  ORTWELD_INLINE Cursor(const Walk<kInputs>& walk, int64_t tile)
      : walk(walk), first((tile * kThreads + threadIdx.x) * kLength), offsets{} {
    if constexpr (kStrided) {
      walk.space.count <= 0x7fffffff ? find_offsets(uint32_t(first)) : find_offsets(first);
    }
  }

  template <class Int>
  ORTWELD_INLINE void find_offsets(Int rest) {
    Int found[kInputs] = {};
#pragma unroll 1
    for (int d = int(walk.space.rank) - 1; d > 0; --d) {
      const Int size = Int(walk.space.sizes[d]), outer = rest / size;
#pragma unroll
      for (int k = 0; k < kInputs; ++k) found[k] += (rest - outer * size) * Int(walk.strides[k][d]);
      rest = outer;
    }
#pragma unroll
    for (int k = 0; k < kInputs; ++k) offsets[k] = found[k] + rest * Int(walk.strides[k][0]);
  }

  ORTWELD_INLINE bool has(int j) const { return first + j < walk.space.count; }

  template <class T>
  ORTWELD_INLINE Pack<Wide<T>, kLength> load(const void* base, int input) const {
    using Stored = Pack<T, kLength>;
    const T* values = static_cast<const T*>(base) + offsets[input];
    Stored stored = Stored::repeat(T{});
    if (walk.strides[input][kStrided ? walk.space.rank - 1 : 0] == 0) {
      if (has(0)) stored = Stored::repeat(*values);
    } else if (has(kLength - 1)) {
      stored = Stored::load(values, kStrided ? 0 : first);
    } else if constexpr (!kStrided) {
      EACH (j)
        if (has(j)) stored[j] = values[first + j];
    }
    Pack<Wide<T>, kLength> wide;
    EACH (j) wide[j] = widen(stored[j]);
    return wide;
  }

  template <class T, class Values>
  ORTWELD_INLINE void store(void* base, const Values& values) const {
    Pack<T, kLength> stored;
    EACH (j) stored[j] = narrow<T>(values[j]);
    if (has(kLength - 1)) return stored.store(base, first);
    if constexpr (!kStrided) {
      EACH (j)
        if (has(j)) static_cast<T*>(base)[first + j] = stored[j];
    }
  }

  template <class F, class Values>
  ORTWELD_INLINE void fold(typename F::Total& total, const Values& values) const {
    auto part = F::identity();
    EACH (j) part = F::combine(part, has(j) ? values[j] : F::identity());
    total = F::combine(total, typename F::Total(part));
  }
};

template <int kLength>
ORTWELD_INLINE int64_t tile_count(const Space& space) {
  return int64_t(uint64_t(space.count + kThreads * kLength - 1) / (kThreads * kLength));
}

// Whether any element of the warp has the value `wanted`.
template <int kLength, class Flags>
ORTWELD_INLINE bool warp_has(const Flags& flags, bool wanted) {
  bool found = false;
  EACH (j) found |= (flags[j] != 0) == wanted;
  return __any_sync(kWholeWarp, found);
}

// Gives each of the warp's elements a place in shared memory: true ones first, false ones last.
template <int kLength>
struct Buckets {
  int base, trues = 0, places[kLength];
  bool mixed;  // if not, the elements stay in their registers

  template <class Flags>
  ORTWELD_INLINE explicit Buckets(const Flags& flags) : base(threadIdx.x / 32 * 32 * kLength) {
    const bool any_true = warp_has<kLength>(flags, true);
    mixed = any_true && warp_has<kLength>(flags, false);
    if (!mixed) {
      trues = any_true ? 32 * kLength : 0;
      return;
    }
    const int lane = threadIdx.x % 32;
    EACH (j) {
      const unsigned votes = __ballot_sync(kWholeWarp, flags[j] != 0);
      const int trues_before = trues + __popc(votes & ((1u << lane) - 1));
      const int falses_before = 32 * j + lane - trues_before;
      places[j] = base + (flags[j] != 0 ? trues_before : 32 * kLength - 1 - falses_before);
      trues += __popc(votes);
    }
  }

  ORTWELD_INLINE int place(int round) const { return base + 32 * round + threadIdx.x % 32; }
  ORTWELD_INLINE bool is_true(int place) const { return place - base < trues; }
};

// Every thread gets the result.
template <class F>
ORTWELD_INLINE typename F::Total fold_block(typename F::Total total) {
  __shared__ typename F::Total of_warp[32];
  const auto fold_warp = [&] {
    for (int step = 16; step > 0; step /= 2) {
      total = F::combine(total, __shfl_down_sync(kWholeWarp, total, step));
    }
  };
  fold_warp();
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
  __syncthreads();
  total = threadIdx.x % 32 < kThreads / 32 ? of_warp[threadIdx.x % 32] : F::identity();
  fold_warp();
  return __shfl_sync(kWholeWarp, total, 0);
}

// Every block folds all blocks' totals in the same order, so the whole grid agrees on the result.
// With more than one block the launch must be cooperative.
template <class F>
ORTWELD_INLINE typename F::Total fold_grid(typename F::Total total, Meeting* meeting, int pass) {
  total = fold_block<F>(total);
  if (gridDim.x == 1) return total;
  volatile uint64_t* totals = meeting->totals[pass % 2];
  if (threadIdx.x == 0) {
    volatile unsigned& generation = meeting->generation;
    const unsigned before = generation;
    totals[blockIdx.x] = bit_cast<uint64_t>(total);
    __threadfence();
    if (atomicInc(&meeting->arrived, gridDim.x - 1) == gridDim.x - 1) {
      __threadfence();
      generation = before + 1;
    }
    while (generation == before) {
    }
    __threadfence();
  }
  __syncthreads();
  total = F::identity();
  for (unsigned block = threadIdx.x; block < gridDim.x; block += kThreads) {
    total = F::combine(total, bit_cast<typename F::Total>(uint64_t(totals[block])));
  }
  return fold_block<F>(total);
}

}  // namespace ortweld::cuda
