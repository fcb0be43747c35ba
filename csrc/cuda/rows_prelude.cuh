// What rendered stages are built from. Only NVRTC compiles this file.
//
// A stage is rendered as a Body, in which kLanes lanes share one position. A line is as many of
// them as lie in one warp.
#pragma once

#include "cuda/atomics.cuh"
#include "cuda/products.cuh"

namespace ortweld::cuda {

// Where a position reads and writes. All are -1 if the line has no position, and a row is -1 if its
// index is bad.
template <class Int, int kLookups>
struct Place {
  Int slot, position;
  int32_t owner;
  int32_t rows[greater(kLookups, 1)];
};

ORTWELD_INLINE int32_t find_row(const RowIndex& index, int64_t position, int64_t rows,
                                Reporter report) {
  if (position < 0) return -1;
  const int64_t given = index[position], row = normalize(given, rows);
  if (row < 0) report(given, rows);
  return int32_t(row);
}

template <class T, int kLength, class Int>
ORTWELD_INLINE Pack<T, kLength> load_pack(const RowSource& source, Int row, int width, int column) {
  using P = Pack<T, kLength>;
  if (row < 0) return P::repeat(T{});
  return P::load(static_cast<const T*>(source.data) + column, int64_t(row) * width);
}

template <int kBytes, class Int>
ORTWELD_INLINE void prefetch_row(const RowSource& source, Int row, int lane) {
  constexpr int kLineBytes = 128;
  const char* first = static_cast<const char*>(source.data) + int64_t(row) * kBytes;
#pragma unroll
  for (int k = 0; k < kBytes; k += kProductLanes * kLineBytes) {
    const int offset = k + lane * kLineBytes;
    if (row >= 0 && offset < kBytes) asm volatile("prefetch.global.L2 [%0];" ::"l"(first + offset));
  }
}

// Keeps the compiler from holding on to what it has loaded.
ORTWELD_INLINE void forget_memory() { asm volatile("" ::: "memory"); }

template <class T, int kLength, class Int>
ORTWELD_INLINE void store_pack(const RowTarget& target, Int row, int width, int column,
                               const Pack<Wide<T>, kLength>& values) {
  if (row < 0) return;
  Pack<T, kLength> stored;
#pragma unroll
  for (int k = 0; k < kLength; ++k) stored[k] = narrow<T>(values[k]);
  stored.store(static_cast<T*>(target.data) + column, int64_t(row) * width);
}

template <Reduction kReduction, class T, int kLength>
ORTWELD_INLINE void scatter_pack(const RowTarget& target, int32_t row, int width, int column,
                                 const Pack<T, kLength>& values) {
  if (row >= 0)
    apply(kReduction, static_cast<T*>(target.data) + int64_t(row) * width + column, values);
}

template <class T>
ORTWELD_INLINE T shuffle(T value, int lane, int lanes) {
  return T(__shfl_sync(kWholeWarp, value, lane, lanes));
}

// Folds over kGroup adjacent lanes, each of which gets the result.
template <Fold kFold, int kGroup, class T>
ORTWELD_INLINE T fold_lanes(T value) {
#pragma unroll
  for (int distance = 1; distance < kGroup; distance *= 2) {
    value = Folder<kFold, T>::combine(value, T(__shfl_xor_sync(kWholeWarp, value, distance)));
  }
  return value;
}

// One lane's part of the row in hand. Where lanes hold the same part, one `writes`.
template <class T, int kLength, Reduction kReduction, Reduction kReset, bool kDivides>
struct Total {
  using Values = Pack<Wide<T>, kLength>;

  int width, column;
  bool writes;
  Values values;

  ORTWELD_INLINE void clear() { values = Values::repeat(identity<Wide<T>>(kReduction)); }

  ORTWELD_INLINE void add(const Values& update) {
#pragma unroll
    for (int k = 0; k < kLength; ++k) values[k] = reduce(kReduction, values[k], update[k]);
  }

  ORTWELD_INLINE void add_lane(int distance) {
    Values other;
#pragma unroll
    for (int k = 0; k < kLength; ++k) other[k] = __shfl_down_sync(kWholeWarp, values[k], distance);
    add(other);
  }

  // Stores the result of a row that has `count` positions.
  ORTWELD_INLINE void finish(const RowTarget& target, int32_t row, int32_t count) {
    using Stored = Pack<T, kLength>;
    if (!writes) return;
    const Stored start = target.start_is_scalar
                             ? Stored::repeat(*static_cast<const T*>(target.start))
                             : Stored::load(target.start, int64_t(row) * width + column);
    Values result;
#pragma unroll
    for (int k = 0; k < kLength; ++k) result[k] = widen(start[k]);
    if (target.reset_value != nullptr && count > 0) {
      const Wide<T> value = widen(*static_cast<const T*>(target.reset_value));
#pragma unroll
      for (int k = 0; k < kLength; ++k) result[k] = reduce(kReset, result[k], value);
    }
#pragma unroll
    for (int k = 0; k < kLength; ++k) {
      result[k] = reduce(kReduction, result[k], values[k]);
      if constexpr (kDivides) result[k] = round_to<T>(result[k]) / counted<T>(count);
    }
    store_pack<T>(target, row, width, column, result);
  }
};

enum class Partial { continued, begun };

// A thread's part in a launch. All of a warp's lanes stay in step wherever they shuffle.
template <class Body>
struct Worker {
  static constexpr int kLine = lesser(Body::kLanes, kWarp), kLines = kWarp / kLine;
  static constexpr int kWarps = Body::kLanes / kLine, kUnroll = Body::kUnroll;
  using Place = typename Body::Place;

  const StageHeader& header;
  const int member = threadIdx.x % kLine, line = threadIdx.x % kWarp / kLine;
  const uint64_t warp;
  const int64_t team = warp / kWarps;  // the warps that share positions
  Body body;

  template <class Arguments>
  ORTWELD_INLINE Worker(const Arguments& arguments, unsigned block)
      : header(arguments.header),
        warp(uint64_t(block) * (Body::kThreads / kWarp) + threadIdx.x / kWarp),
        body{arguments, int(warp % kWarps) * kWarp + member} {}

  // Each lane looks up one position, and the lines then take turns at what the lanes found.
  ORTWELD_INLINE void walk_in_order() {
    const int64_t first = team * header.positions_per_warp;
    const int found = int(lesser<int64_t>(header.count - first, header.positions_per_warp));
    const int lane = threadIdx.x % kWarp;
    Place own{-1, lane < found ? first + lane : -1};
    body.look_up(own);
    for (int done = 0; done < found; done += kUnroll * kLines) {
      Place places[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const int from = done + u * kLines + line;
        places[u] = fetch<kWarp>(own, from);
        places[u].slot = places[u].position = from < found ? first + from : -1;
      }
      visit(places, [](const Place&) {});
    }
  }

  // The first teams have a run to each line, and the others 32 rows each, in case they are empty.
  ORTWELD_INLINE void walk_by_plan() {
    const int64_t spare = team - ceil_div(header.runs.count, kLines);
    clear();
    if (spare < 0) return walk_run(int32_t(team) * kLines + line);
    const int64_t end = lesser<int64_t>((spare + 1) * kWarp, header.rows);
    for (int64_t row = spare * kWarp + line; row < end; row += kLines) {
      if (header.plan.begin(row) >= header.plan.begin(row + 1)) finish(int32_t(row), 0);
    }
  }

  // A line finishes the last row that its run began. For a hub, the warp's lines work together.
  ORTWELD_INLINE void join_runs() {
    constexpr int kMaxRunsAlone = 8;
    const int32_t run = int32_t(team) * kLines + line;
    const int32_t row = run < header.runs.count ? header.runs.last_rows[run] : -1;
    const int32_t end = row < 0 ? 0 : header.plan.begin(row + 1);
    const int32_t count = row < 0 ? 0 : end - header.plan.begin(row);
    const int32_t last_run = (end - 1) / header.runs.length;
    const bool is_hub = row >= 0 && last_run - run > kMaxRunsAlone;
    if (row >= 0 && !is_hub) {
      clear();
      add_partial(run, Partial::begun);
      for (int32_t later = run + 1; later <= last_run; ++later)
        add_partial(later, Partial::continued);
      finish(row, count);
    }
    for (unsigned hubs = __ballot_sync(kWholeWarp, is_hub && member == 0); hubs != 0;
         hubs &= hubs - 1) {
      const auto of_hub = [&](int32_t own) { return shuffle(own, __ffs(hubs) - 1, kWarp); };
      join_hub(of_hub(row), of_hub(count), of_hub(run), of_hub(last_run));
    }
  }

 private:
  // Loading and using are apart, so that the loads of several positions overlap. `turn_to` is told
  // of each position before it is added to the totals.
  template <class Turn>
  ORTWELD_INLINE void visit(const Place (&places)[kUnroll], Turn turn_to) {
    typename Body::Loaded loaded[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; u += Body::kTogether) body.load(places + u, loaded + u);
#pragma unroll
    for (int u = 0; u < kUnroll; u += Body::kTogether)
      body.run(places + u, loaded + u, [&](int k) { turn_to(places[u + k]); });
  }

  template <int kAmong>
  ORTWELD_INLINE Place fetch(Place place, int from) const {
    if constexpr (kLine > 1) {
#pragma unroll
      for (int k = 0; k < Body::kLookups; ++k) place.rows[k] = shuffle(place.rows[k], from, kAmong);
      if constexpr (Body::kPlanned) place.owner = shuffle(place.owner, from, kAmong);
      if constexpr (Body::kPlanned && Body::kUsesPosition)
        place.position = shuffle(place.position, from, kAmong);
    }
    return place;
  }

  // Positions with a bad index come last in a plan, and have no owner.
  ORTWELD_INLINE Place place_at(int32_t slot) const {
    if (slot < 0) return {-1, -1, -1};
    return {slot, header.plan.position(slot), header.owners[slot]};
  }

  ORTWELD_INLINE void walk_run(int32_t run) {
    // A short line looks up several positions in each lane.
    constexpr int kEach = greater(kUnroll / kLine, 1), kBatch = kEach * kLine;
    const int32_t first = int32_t(lesser<int64_t>(int64_t(run) * header.runs.length, header.count));
    const int32_t length = lesser(header.runs.length, header.plan.count - first);
    int32_t row = place_at(first - 1).owner, count = 0;
    bool is_continued = true;
    for (int32_t done = 0; __any_sync(kWholeWarp, done < length); done += kBatch) {
      const auto slot_at = [&](int k) { return done + k < length ? first + done + k : -1; };
      Place own[kEach];
#pragma unroll
      for (int k = 0; k < kEach; ++k) {
        own[k] = place_at(slot_at(k * kLine + member));
        body.look_up(own[k]);
      }
#pragma unroll 1
      for (int from = 0; from < kBatch; from += kUnroll) {
        Place places[kUnroll];
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          places[u] = fetch<kLine>(own[u / kLine], from + u);
          places[u].slot = slot_at(from + u);
        }
        visit(places, [&](const Place& place) {
          if (place.slot >= 0 && place.owner != row) {
            if (is_continued) {
              keep_partial(run, Partial::continued);
            } else if (row >= 0) {
              finish(row, count);
            }
            clear();
            row = place.owner;
            count = 0;
            is_continued = false;
          }
          ++count;
        });
      }
    }
    if (length == 0) return;
    keep_partial(run, is_continued ? Partial::continued : Partial::begun);
    if (body.lane == 0) header.runs.last_rows[run] = is_continued ? -1 : row;
  }

  ORTWELD_INLINE void join_hub(int32_t row, int32_t count, int32_t run, int32_t last_run) {
    clear();
    if (line == 0) add_partial(run, Partial::begun);
#pragma unroll 8
    for (int32_t later = run + 1 + line; later <= last_run; later += kLines)
      add_partial(later, Partial::continued);
    for (int distance = kWarp / 2; distance >= kLine; distance /= 2) {
      body.for_totals([&](auto& total, const RowTarget&, int) { total.add_lane(distance); });
    }
    if (line == 0) finish(row, count);
  }

  ORTWELD_INLINE void clear() {
    body.for_totals([](auto& total, const RowTarget&, int) { total.clear(); });
  }

  ORTWELD_INLINE void finish(int32_t row, int32_t count) {
    body.for_totals(
        [&](auto& total, const RowTarget& target, int) { total.finish(target, row, count); });
  }

  ORTWELD_INLINE char* partial(int32_t run, Partial which, int total) const {
    const int64_t number = (2 * int64_t(run) + int(which)) * Body::kTotals + total;
    return static_cast<char*>(header.runs.partials) +
           (number * Body::kLanes + body.lane) * Body::kTotalBytes;
  }

  ORTWELD_INLINE void keep_partial(int32_t run, Partial which) {
    body.for_totals([&](auto& total, const RowTarget&, int k) {
      total.values.store(partial(run, which, k), 0);
    });
  }

  ORTWELD_INLINE void add_partial(int32_t run, Partial which) {
    body.for_totals([&](auto& total, const RowTarget&, int k) {
      total.add(total.values.load(partial(run, which, k), 0));
    });
  }
};

template <class Body, class Arguments, class Work>
ORTWELD_INLINE void for_each_block(const Arguments& arguments, Work work) {
  if constexpr (Body::kTogether == 1) {
    work(Worker<Body>(arguments, blockIdx.x));
  } else {
    Body::share(arguments);
    __syncthreads();
    for (unsigned block = blockIdx.x; block < arguments.header.blocks; block += gridDim.x)
      work(Worker<Body>(arguments, block));
  }
}

}  // namespace ortweld::cuda
