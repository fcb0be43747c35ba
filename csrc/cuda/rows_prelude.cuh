// What rendered stages are built from. Only NVRTC compiles this file, after render/stage.cc has
// defined the stage's constants, such as kLanes, and the types of a position, Int, and of a Row.
//
// A stage is rendered as a Body, in which kLanes lanes share one position. They are a sub-warp or,
// if there are more than 32, a group of warps.
#pragma once

#include "core/sampling.h"
#include "cuda/atomics.cuh"
#include "cuda/products.cuh"

namespace ortweld::cuda {

inline constexpr int kSubWarp = lesser(kLanes, kWarp);
inline constexpr int kSubWarps = kWarp / kSubWarp;  // in a warp
inline constexpr int kWarps = kLanes / kSubWarp;    // in a group

struct Arguments {
  StageHeader header;
  RowIndex indices[greater(kIndices, 1)];
  RowSource sources[greater(kSources, 1)];
  RowTarget targets[kTargets];
  Images images[greater(kImages, 1)];
  Motion motions[kIsScan ? kSources + kTargets : 1];
};

// Where a position reads and writes. All are -1 if the sub-warp has no position, and a row is -1 if
// its index is bad.
struct Place {
  Int slot, position;
  int32_t owner;
  Row rows[greater(kLookups, 1)];
};

// For an index that the kernel has computed. A sub-warp without a position computes nonsense.
ORTWELD_INLINE int64_t checked_row(int64_t index, int64_t position, int64_t rows, Reporter report) {
  const int64_t row = normalize(index, rows);
  if (row < 0 && position >= 0) report(index, rows);
  return row;
}

ORTWELD_INLINE int32_t find_row(const RowIndex& index, int64_t position, int64_t rows,
                                Reporter report) {
  if (position < 0) return -1;
  const int64_t given = index[position], row = normalize(given, rows);
  if (row < 0) report(given, rows);
  return int32_t(row);
}

// Nothing reads what is computed at such a position, or at none.
ORTWELD_INLINE bool is_padding(const Arguments& a, int64_t position) {
  if (kIndices == 0 || !a.header.report.skips_padding) return false;
  return position < 0 || a.indices[0][position] == kPadding;
}

// Row -1 is read from the first and written to the second, so that no access needs a branch.
__device__ __align__(16) uint64_t zero_row[kWidestRow];
__device__ __align__(16) uint64_t spare_row[kWidestRow];

template <class T, int kWidth, class Number>
ORTWELD_INLINE const T* row_of(const RowSource& source, Number row) {
  const T* found = static_cast<const T*>(source.data) + int64_t(row) * kWidth;
  return row < 0 ? reinterpret_cast<const T*>(zero_row) : found;
}

template <class T, int kWidth, class Number>
ORTWELD_INLINE T* row_of(const RowTarget& target, Number row) {
  T* found = static_cast<T*>(target.data) + int64_t(row) * kWidth;
  return row < 0 ? reinterpret_cast<T*>(spare_row) : found;
}

// Only a scan writes what it loads. In any other launch the assembler may move a load up past a
// store.
template <int kLength, class T>
ORTWELD_INLINE Pack<T, kLength> load_pack(const T* first) {
  using P = Pack<T, kLength>;
  const auto* bits = reinterpret_cast<const BitsOf<P>*>(first);
  return bit_cast<P>(kIsScan ? *bits : __ldg(bits));
}

ORTWELD_INLINE void prefetch_line(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

template <int kWidth, class T>
ORTWELD_INLINE void prefetch_row(const T* row, int lane) {
  constexpr int kCacheLine = 128 / sizeof(T);
#pragma unroll
  for (int k = 0; k < kWidth; k += kLanes * kCacheLine) {
    const int column = lesser(k + lane * kCacheLine, kWidth - 1);
    prefetch_line(row + column);
  }
}

template <class T, int kLength>
ORTWELD_INLINE void store_pack(T* first, Pack<Wide<T>, kLength> values) {
  Pack<T, kLength> stored;
#pragma unroll
  for (int k = 0; k < kLength; ++k) stored[k] = narrow<T>(values[k]);
  stored.store(first, 0);
}

// Gives each thread's value to all. It is for a scan whose position has the whole block.
template <class T>
ORTWELD_INLINE const T* exchange(T value) {
  __shared__ T values[kThreads];
  __syncthreads();
  values[threadIdx.x] = value;
  __syncthreads();
  return values;
}

template <class T>
ORTWELD_INLINE T shuffle(T value, int lane, int lanes) {
  if constexpr (kIsScan && kWarps > 1) return exchange(value)[unsigned(lane) % kLanes];
  return T(__shfl_sync(kWholeWarp, value, lane, lanes));
}

// Folds over kGroup adjacent lanes, each of which gets the result.
template <Reduction kReduction, int kGroup, class T>
ORTWELD_INLINE T fold_lanes(T value) {
#pragma unroll
  for (int distance = 1; distance < lesser(kGroup, kWarp); distance *= 2)
    value = reduce(kReduction, value, T(__shfl_xor_sync(kWholeWarp, value, distance)));
  if constexpr (kGroup > kWarp) {
    // Each warp takes the totals of its group's warps, and folds those in turn.
    constexpr int kParts = kGroup / kWarp;
    const int first = threadIdx.x / kGroup * kGroup;
    return fold_lanes<kReduction, kParts>(exchange(value)[first + threadIdx.x % kParts * kWarp]);
  }
  return value;
}

// All of a warp's lanes stay in step wherever they shuffle.
struct Thread {
  const int member = threadIdx.x % kSubWarp;
  const int sub_warp = threadIdx.x % kWarp / kSubWarp;
  const uint64_t warp;
  const int64_t group = warp / kWarps;
  const int lane = int(warp % kWarps) * kWarp + member;

  // The warp's own place in the launch, or that of a warp whose work it does.
  ORTWELD_INLINE Thread() : warp(uint64_t(blockIdx.x) * (kThreads / kWarp) + threadIdx.x / kWarp) {}
  ORTWELD_INLINE explicit Thread(uint32_t number) : warp(number) {}

  ORTWELD_INLINE int32_t run() const { return int32_t(group) * kSubWarps + sub_warp; }
};

// Of a run's two partial results: for the row that it goes on with, or for the last that it begins.
enum class Partial { continued, begun };

// One lane's pack of a row of target kTarget, in one step of the row's Distribution. The stage's
// totals are numbered, and this target's begin at kFirst.
template <class T, int kLength, int kPacks, int kRepeats, Reduction kReduction, bool kResets,
          Reduction kReset, bool kDivides, int kTarget, int kFirst>
struct Total {
  using Values = Pack<Wide<T>, kLength>;

  const Arguments& a;
  const int step, lane;
  Values values = empty();

  static ORTWELD_INLINE Values empty() { return Values::repeat(identity<Wide<T>>(kReduction)); }

  ORTWELD_INLINE void add(Values update, bool is_present = true) {
#pragma unroll
    for (int k = 0; k < kLength; ++k) {
      const Wide<T> sum = reduce(kReduction, values[k], update[k]);
      values[k] = is_present ? sum : values[k];
    }
  }

  ORTWELD_INLINE void add_lane(int distance) {
    Values other;
#pragma unroll
    for (int k = 0; k < kLength; ++k) other[k] = __shfl_down_sync(kWholeWarp, values[k], distance);
    add(other);
  }

  ORTWELD_INLINE Values& partial(int32_t run, Partial which) const {
    char* first = static_cast<char*>(a.header.runs.partials) +
                  ((2 * int64_t(run) + int(which)) * kTotals * kLanes + lane) * kTotalBytes;
    return *reinterpret_cast<Values*>(first + (kFirst + step) * kLanes * kTotalBytes);
  }

  // Stores the result of a row that has `count` positions.
  ORTWELD_INLINE void finish(int32_t row, int32_t count) const {
    using Stored = Pack<T, kLength>;
    const RowTarget& target = a.targets[kTarget];
    const Distribution columns{kLanes, kLength, kPacks, kRepeats};
    if (!columns.owns(step, lane)) return;
    const int64_t offset = int64_t(row) * (kPacks * kLength) + columns.first(step, lane);
    const Stored start = target.start_is_scalar
                             ? Stored::repeat(*static_cast<const T*>(target.start))
                             : Stored::load(target.start, offset);
    Values result;
#pragma unroll
    for (int k = 0; k < kLength; ++k) {
      result[k] = widen(start[k]);
      if (kResets && count > 0)
        result[k] = reduce(kReset, result[k], widen(*static_cast<const T*>(target.reset_value)));
      result[k] = reduce(kReduction, result[k], values[k]);
      if constexpr (kDivides) result[k] = round_to<T>(result[k]) / counted<T>(count);
    }
    store_pack(static_cast<T*>(target.data) + offset, result);
  }
};

// The rows that lane `from` has looked up, among kAmong lanes.
template <int kAmong>
ORTWELD_INLINE Place fetch_rows(Place place, int from) {
#pragma unroll
  for (int k = 0; k < kLookups && kLanes > 1; ++k)
    place.rows[k] = shuffle(place.rows[k], from, kAmong);
  return place;
}

// Each lane looks up one position, and the sub-warps then take turns at what the lanes found.
template <class Body>
ORTWELD_INLINE void walk_in_order(const Arguments& a, const Thread& thread) {
  Body body{a, thread.lane};
  const int64_t first = thread.group * a.header.positions_per_warp;
  const int found = int(lesser<int64_t>(a.header.count - first, a.header.positions_per_warp));
  const int lane = threadIdx.x % kWarp;
  Place own{-1, Int(lane < found ? first + lane : -1)};
  body.look_up(own);
  if (__all_sync(kWholeWarp, is_padding(a, own.position))) return;
#pragma unroll 1
  for (int done = 0; done < found; done += kPositions * kSubWarps) {
    Place places[kPositions];
#pragma unroll
    for (int k = 0; k < kPositions; ++k) {
      const int from = done + k * kSubWarps + thread.sub_warp;
      places[k] = fetch_rows<kWarp>(own, from);
      places[k].slot = places[k].position = from < found ? first + from : -1;
    }
    body.run(places, [](const Place&) {});
  }
}

// Positions with a bad index come last in a plan, and have no owner.
ORTWELD_INLINE Place place_at(const StageHeader& header, int32_t slot) {
  if (slot < 0) return {-1, -1, -1};
  return {slot, header.plan.position(slot), header.owners[slot]};
}

// Each sub-warp has a run. The body calls `turn_to` before it adds a position to its totals.
template <class Body>
ORTWELD_INLINE void walk_by_plan(const Arguments& a, const Thread& thread) {
  // A short sub-warp looks up several positions in each lane.
  constexpr int kEach = greater(kPositions / kSubWarp, 1), kBatch = kEach * kSubWarp;
  const StageHeader& header = a.header;
  const int32_t run = thread.run();
  const int32_t first = int32_t(lesser<int64_t>(int64_t(run) * header.runs.length, header.count));
  const int32_t length = lesser(header.runs.length, header.plan.count - first);
  const Place start = place_at(header, length > 0 ? first : -1);
  if (__all_sync(kWholeWarp, start.owner < 0 && is_padding(a, start.position))) {
    if (length > 0 && thread.lane == 0) header.runs.last_rows[run] = -1;
    return;
  }
  Body body{a, thread.lane};
  int32_t row = place_at(header, first - 1).owner, count = 0;
  Partial which = Partial::continued;
  const auto keep_partials = [&] {
    body.for_each_total([&](auto& total) { total.partial(run, which) = total.values; });
  };
  const auto turn_to = [&](const Place& place) {
    if (place.slot >= 0 && place.owner != row) {
      if (which == Partial::continued) {
        keep_partials();
      } else if (row >= 0) {
        body.for_each_total([&](auto& total) { total.finish(row, count); });
      }
      body.for_each_total([](auto& total) { total.values = total.empty(); });
      row = place.owner;
      count = 0;
      which = Partial::begun;
    }
    ++count;
  };
  for (int32_t done = 0; __any_sync(kWholeWarp, done < length); done += kBatch) {
    const auto slot_at = [&](int k) { return done + k < length ? first + done + k : -1; };
    Place own[kEach];
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      own[k] = place_at(header, slot_at(k * kSubWarp + thread.member));
      body.look_up(own[k]);
    }
    const int end = lesser(kBatch, header.runs.length - done);
#pragma unroll 1
    for (int from = 0; from < end; from += kPositions) {
      Place places[kPositions];
#pragma unroll
      for (int k = 0; k < kPositions; ++k) {
        Place& place = places[k] = fetch_rows<kSubWarp>(own[k / kSubWarp], from + k);
        if (kLanes > 1) place.owner = shuffle(place.owner, from + k, kSubWarp);
        if (kLanes > 1 && kUsesPosition)
          place.position = shuffle(place.position, from + k, kSubWarp);
        place.slot = slot_at(from + k);
      }
      body.run(places, turn_to);
    }
  }
  if (length == 0) return;
  keep_partials();
  if (thread.lane == 0) header.runs.last_rows[run] = which == Partial::continued ? -1 : row;
}

// A position's lanes stay with it through all the iterations. Its state passes through the cache.
template <class Body>
ORTWELD_INLINE void scan(const Arguments& first) {
  constexpr int kAhead = 8, kCacheLine = 128;
  const Thread thread;
  const int64_t position = thread.group * kSubWarps + thread.sub_warp;
  const int64_t own_line = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kCacheLine;
  Place place{-1, Int(position < first.header.count ? position : -1)};
  Arguments a = first;
#pragma unroll 1
  for (int64_t iteration = 0; iteration < first.header.iterations; ++iteration) {
#pragma unroll
    for (int k = 0; k < kSources; ++k) {
      const Motion motion = first.motions[k];
      const char* data = static_cast<const char*>(first.sources[k].data);
      a.sources[k].data = motion.at(data, iteration);
      // The threads fetch later items together, since no other work hides the wait for memory.
      const bool has_line = motion.mask < 0 && own_line < greater(motion.stride, -motion.stride);
      if (has_line && iteration + kAhead < first.header.iterations)
        prefetch_line(motion.at(data, iteration + kAhead) + own_line);
    }
#pragma unroll
    for (int k = 0; k < kTargets; ++k)
      a.targets[k].data = first.motions[kSources + k].at(first.targets[k].data, iteration);
    if (kHasCondition && (first.header.iterations - iteration) % 2 == 0) {
      if (!__any_sync(kWholeWarp, *row_of<Bool, 1>(a.sources[kCondition], place.position))) break;
    }
    Body body{a, thread.lane};
    body.look_up(place);
    body.run(&place, [](const Place&) {});
    kWarps > 1 ? __syncthreads() : __syncwarp();
  }
}

template <class Body>
ORTWELD_INLINE void walk_as(const Arguments& a, const Thread& thread) {
  if constexpr (kIsPlanned) {
    walk_by_plan<Body>(a, thread);
  } else {
    walk_in_order<Body>(a, thread);
  }
}

// With products, a block first copies the matrices, and so stays for an equal share of the work.
template <class Body>
ORTWELD_INLINE void walk(const Arguments& a) {
  if constexpr (kIsScan) {
    scan<Body>(a);
  } else if constexpr (kHasProducts) {
    __syncthreads();
    const uint32_t first = uint64_t(a.header.warps) * blockIdx.x / gridDim.x;
    const uint32_t end = uint64_t(a.header.warps) * (blockIdx.x + 1) / gridDim.x;
    for (uint32_t warp = first + threadIdx.x / kWarp; warp < end; warp += kThreads / kWarp)
      walk_as<Body>(a, Thread(warp));
  } else {
    walk_as<Body>(a, Thread());
  }
}

// In the first groups, a sub-warp finishes the last row that its run began, and for a hub the
// warp's sub-warps work together. The other groups have 32 rows each, and finish those that are
// empty.
template <class Total>
ORTWELD_INLINE void join_total(const Arguments& a, int step) {
  constexpr int kMaxRunsAlone = 8;
  const StageHeader& header = a.header;
  const Thread thread;
  Total total{a, step, thread.lane};
  if (const int64_t spare = thread.group - ceil_div(header.runs.count, kSubWarps); spare >= 0) {
    const int64_t end = lesser<int64_t>((spare + 1) * kWarp, header.rows);
#pragma unroll 1
    for (int64_t row = spare * kWarp + thread.sub_warp; row < end; row += kSubWarps) {
      if (header.plan.begin(row) >= header.plan.begin(row + 1)) total.finish(int32_t(row), 0);
    }
    return;
  }

  const int32_t run = thread.run();
  const int32_t row = run < header.runs.count ? header.runs.last_rows[run] : -1;
  const int32_t end = row < 0 ? 0 : header.plan.begin(row + 1);
  const int32_t count = row < 0 ? 0 : end - header.plan.begin(row);
  const int32_t last_run = (end - 1) / header.runs.length;
  const bool is_hub = row >= 0 && last_run - run > kMaxRunsAlone;
  if (row >= 0 && !is_hub) {
    total.add(total.partial(run, Partial::begun));
#pragma unroll 1
    for (int32_t later = run + 1; later <= last_run; ++later)
      total.add(total.partial(later, Partial::continued));
    total.finish(row, count);
  }
  for (unsigned hubs = __ballot_sync(kWholeWarp, is_hub && thread.member == 0); hubs != 0;
       hubs &= hubs - 1) {
    const auto of_hub = [&](int32_t own) { return shuffle(own, __ffs(hubs) - 1, kWarp); };
    const int32_t first = of_hub(run), last = of_hub(last_run);
    const int32_t hub = of_hub(row), hub_count = of_hub(count);
    total.values = total.empty();
    if (thread.sub_warp == 0) total.add(total.partial(first, Partial::begun));
#pragma unroll 8
    for (int32_t later = first + 1 + thread.sub_warp; later <= last; later += kSubWarps)
      total.add(total.partial(later, Partial::continued));
    for (int distance = kWarp / 2; distance >= kSubWarp; distance /= 2) total.add_lane(distance);
    if (thread.sub_warp == 0) total.finish(hub, hub_count);
  }
}

}  // namespace ortweld::cuda

using namespace ortweld;
using namespace ortweld::cuda;
