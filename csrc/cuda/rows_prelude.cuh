// What rendered stages are built from. Only NVRTC compiles this file.
//
// A stage is rendered as a Body, in which kLanes lanes share one position. A line is as many of
// them as lie in one warp. A team is one or more lines, which take turns at the team's positions.
#pragma once

#include "cuda/atomics.cuh"
#include "cuda/rows_abi.h"

namespace ortweld::cuda {

// Where a position reads and writes. All are -1 if the line has no position, and a row is -1 if its
// index is bad.
template <class Int, int kLookups>
struct Place {
  Int slot, position;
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

// One lane's part of the row that its team owns. Where lanes hold the same part, one `writes`.
template <class T, int kLength, Reduction kReduction, Reduction kReset>
struct Total {
  using Values = Pack<Wide<T>, kLength>;

  int width, column;
  bool writes;
  Values values = Values::repeat(identity<Wide<T>>(kReduction));

  ORTWELD_INLINE void add(const Values& update) {
#pragma unroll
    for (int k = 0; k < kLength; ++k) values[k] = reduce(kReduction, values[k], update[k]);
  }

  ORTWELD_INLINE void start(const RowTarget& target, int32_t row, int32_t count) {
    using Stored = Pack<T, kLength>;
    const Stored stored = target.start_is_scalar
                              ? Stored::repeat(*static_cast<const T*>(target.start))
                              : Stored::load(target.start, int64_t(row) * width + column);
#pragma unroll
    for (int k = 0; k < kLength; ++k) values[k] = widen(stored[k]);
    if (target.reset_value == nullptr || count == 0) return;
    const Wide<T> value = widen(*static_cast<const T*>(target.reset_value));
#pragma unroll
    for (int k = 0; k < kLength; ++k) values[k] = reduce(kReset, values[k], value);
  }

  ORTWELD_INLINE void add_lane(int distance) {
    Values other;
#pragma unroll
    for (int k = 0; k < kLength; ++k) other[k] = __shfl_down_sync(kWholeWarp, values[k], distance);
    add(other);
  }

  ORTWELD_INLINE void finish(const RowTarget& target, int32_t row, int32_t count) {
    if constexpr (kReduction == Reduction::mean) {
#pragma unroll
      for (int k = 0; k < kLength; ++k) values[k] = round_to<T>(values[k]) / counted<T>(count);
    }
    if (writes) store_pack<T>(target, row, width, column, values);
  }
};

// All of a warp's lanes stay in step, whichever team they are in, so that they can shuffle.
template <class Body>
struct Team {
  static constexpr int kLine = lesser(Body::kLanes, kWarp), kWarps = Body::kLanes / kLine;
  using Int = typename Body::Int;

  const StageHeader& header;
  int size, lines, member, line;
  int64_t unit;  // which row, chunk or run of positions the team has
  Body body;

  template <class Arguments>
  ORTWELD_INLINE Team(const Arguments& arguments, int size_log, uint32_t block)
      : header(arguments.header),
        size(1 << size_log),
        lines(size / kLine),
        member(threadIdx.x & (size - 1)),
        line(member / kLine),
        unit(int64_t(block) * (Body::kThreads >> size_log) + (threadIdx.x >> size_log)),
        body{arguments, int(uint32_t(unit) % kWarps * kWarp + threadIdx.x % kLine)} {
    unit = uint64_t(unit) / kWarps;
  }

  // Each lane looks up one position, and the lines then work through what the lanes found. Loading
  // and using are apart, so that the loads of several positions overlap.
  ORTWELD_INLINE void visit(Int slot, Int end) {
    for (; __any_sync(kWholeWarp, slot < end); slot = lesser<Int>(slot + size, end)) {
      const int found = int(lesser<Int>(end - slot, size));
      typename Body::Place own;
      own.position = member < found ? position_at(slot + member) : -1;
      body.look_up(own);
      for (int first = 0; __any_sync(kWholeWarp, first < found); first += Body::kUnroll * lines) {
        typename Body::Place places[Body::kUnroll];
        typename Body::Loaded loaded[Body::kUnroll];
#pragma unroll
        for (int u = 0; u < Body::kUnroll; ++u) {
          const int from = first + u * lines + line;
          places[u] = fetch(own, from, from < found ? slot + from : -1);
          body.load(places[u], loaded[u]);
        }
#pragma unroll
        for (int u = 0; u < Body::kUnroll; ++u) body.run(places[u], loaded[u]);
      }
    }
  }

  ORTWELD_INLINE Int position_at(Int slot) const {
    if constexpr (Body::kPlanned) return header.plan.position(slot);
    return slot;
  }

  ORTWELD_INLINE auto fetch(typename Body::Place place, int from, Int slot) const {
    place.slot = slot;
    if constexpr (kLine > 1) {
      place.position =
          Body::kPlanned && Body::kUsesPosition ? shuffle(place.position, from, size) : slot;
#pragma unroll
      for (int k = 0; k < Body::kLookups; ++k) place.rows[k] = shuffle(place.rows[k], from, size);
    }
    return place;
  }

  // Positions with a bad index come last in a plan. They count as one more row, which is not
  // stored.
  ORTWELD_INLINE int32_t begin(int64_t row) const {
    return row > header.rows ? header.plan.count : header.plan.begin(row);
  }

  ORTWELD_INLINE void enter(int64_t row) { body.enter(row < header.rows ? int32_t(row) : -1); }

  ORTWELD_INLINE char* chunk_sum(int64_t chunk, int total) const {
    return static_cast<char*>(header.chunks.sums) +
           ((chunk * Body::kTotals + total) * Body::kLanes + body.lane) * kTotalBytes;
  }

  ORTWELD_INLINE void add_chunks(int32_t chunk, int32_t end) {
    for (chunk += line; chunk < end; chunk += lines) {
      body.for_totals([&](auto& total, const RowTarget&, int k) {
        total.add(total.values.load(chunk_sum(chunk, k), 0));
      });
    }
  }

  // Leaves the lines' totals in the first.
  ORTWELD_INLINE void join_lines() {
    for (int distance = size / 2; distance >= kLine; distance /= 2) {
      body.for_totals([&](auto& total, const RowTarget&, int) { total.add_lane(distance); });
    }
  }
};

template <class Body, class Arguments>
ORTWELD_INLINE void run_in_order(const Arguments& arguments) {
  const StageHeader& header = arguments.header;
  Team<Body> team(arguments, kWarpLog, blockIdx.x);
  const int64_t first = team.unit * header.positions_per_warp;
  team.body.enter(-1);
  team.visit(first, lesser(first + header.positions_per_warp, header.count));
}

template <class Body, class Arguments>
ORTWELD_INLINE void run_chunks(const Arguments& arguments) {
  const Chunks& chunks = arguments.header.chunks;
  Team<Body> team(arguments, kWarpLog, blockIdx.x);
  if (team.unit >= chunks.count) return;
  const int32_t first = int32_t(team.unit) * chunks.length, end = first + chunks.length;
  // A search with 32 probes a step, for the first row that begins after `first`.
  int64_t next = 0;
  for (int64_t span = arguments.header.rows + 2; span > 1;) {
    span = ceil_div(span, kWarp);
    const bool before = team.begin(next + (team.member + 1) * span - 1) <= first;
    next += __popc(__ballot_sync(kWholeWarp, before)) * span;
  }
  const bool whole = next > 0 && team.begin(next) >= end;
  if (team.member == 0 && team.body.lane == 0) {
    const bool leads = whole && team.begin(next - 1) > first - chunks.length;
    chunks.hubs[team.unit] = leads ? int32_t(next - 1) : -1;
  }
  if (!whole) return;
  team.enter(next - 1);
  team.visit(first, end);
  team.join_lines();
  if (team.line != 0) return;
  team.body.for_totals([&](auto& total, const RowTarget&, int k) {
    total.values.store(team.chunk_sum(team.unit, k), 0);
  });
}

template <class Body, class Arguments>
ORTWELD_INLINE void run_rows(const Arguments& arguments) {
  const StageHeader& header = arguments.header;
  const Chunks& chunks = header.chunks;
  // Hubs take longest, so the first blocks do them, a warp each.
  const bool is_hub = blockIdx.x < header.hub_blocks;
  Team<Body> team(arguments, is_hub ? kWarpLog : header.team_log,
                  blockIdx.x - (is_hub ? 0 : header.hub_blocks));
  int32_t row = int32_t(team.unit);
  if (is_hub) {
    row = row < chunks.count ? chunks.hubs[row] : -1;
    if (row < 0) return;
  }
  int32_t slot = team.begin(row), end = greater(slot, team.begin(row + 1));
  // The head runs up to the first whole chunk.
  int32_t stop = end;
  if (end - slot >= chunks.length) {
    const int32_t boundary = int32_t(ceil_div(slot, chunks.length)) * chunks.length;
    if (end - boundary >= chunks.length) stop = boundary;
  }
  const bool is_left_to_a_hub = stop != end && !is_hub;
  if (is_left_to_a_hub) slot = stop = end;
  const bool stores = team.line == 0 && row < header.rows && !is_left_to_a_hub;
  const int32_t count = end - slot;

  team.enter(row);
  if (stores)
    team.body.for_totals(
        [&](auto& total, const RowTarget& target, int) { total.start(target, row, count); });
  while (true) {
    team.visit(slot, stop);
    if (stop == end) break;
    team.add_chunks(stop / chunks.length, end / chunks.length);
    slot = end / chunks.length * chunks.length;
    stop = end;
  }
  team.join_lines();
  if (stores)
    team.body.for_totals(
        [&](auto& total, const RowTarget& target, int) { total.finish(target, row, count); });
}

}  // namespace ortweld::cuda
