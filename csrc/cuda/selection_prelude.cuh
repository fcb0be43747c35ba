// What rendered selections are built from. Only NVRTC compiles this file, after
// render/selection.cc has defined the selection's constants, such as kCount.
//
// A block walks along its rows a tile at a time. Each lane has kEach columns of each of its warp's
// rows, so a row's scores never leave the warp's registers.
#pragma once

#include "core/arithmetic.h"
#include "cuda/pack.cuh"
#include "cuda/selection_abi.h"

namespace ortweld::cuda {

inline constexpr int kLanes = 32, kRows = kSelectionWarpRows, kEach = kTileColumns / kLanes;
inline constexpr int kThreads = SelectionTile{kTileRows, kTileColumns}.threads();

struct Arguments {
  SelectionHeader header;
  Matrices operands[greater(kOperands, 1)];
};

ORTWELD_INLINE int lane_number() { return threadIdx.x % kLanes; }

// One matrix of an input of the scores.
template <class T, bool kHasRows, bool kHasColumns>
struct Operand {
  const T* data;
  int64_t row_stride;

  ORTWELD_INLINE Operand(const Matrices& all, int64_t batch)
      : data(static_cast<const T*>(all.data) + all.offset_of(batch)), row_stride(all.row_stride) {}

  ORTWELD_INLINE Wide<T> operator()(int64_t row, uint32_t column) const {
    const T* element = data + (kHasRows ? row * row_stride : 0) + (kHasColumns ? column : 0);
    return widen(bit_cast<T>(__ldg(reinterpret_cast<const BitsOf<T>*>(element))));
  }
};

// A product is computed this many depths at a time.
inline constexpr int kStep = kDepth <= 4 ? 4 : kDepth <= 8 ? 8 : 16;

// A thread's part in copying a factor's tiles to shared memory. Its lines are the rows of the left
// factor, or the columns of the right one.
template <int kLines, bool kIsDenseInDepth>
struct Factor {
  static constexpr int kHeld = kLines * kStep / kThreads;

  const float* data;
  int64_t line_stride, depth_stride;

  ORTWELD_INLINE float at(int64_t line, int depth) const {
    return __ldg(data + line * line_stride + depth * depth_stride);
  }

  // Adjacent lanes read adjacent elements.
  ORTWELD_INLINE int line_of(int k) const {
    const unsigned place = k * kThreads + threadIdx.x;
    return kIsDenseInDepth ? place / kStep : place % kLines;
  }
  ORTWELD_INLINE int depth_of(int k) const {
    const unsigned place = k * kThreads + threadIdx.x;
    return kIsDenseInDepth ? place % kStep : place / kLines;
  }

  // A place past an end repeats the last one, so that the loads need no branch.
  ORTWELD_INLINE Pack<float, kHeld> fetch(int64_t first_line, int64_t end_line,
                                          int first_depth) const {
    const float* lines = data + first_line * line_stride;
    const int last = int(lesser<int64_t>(end_line - first_line, kLines)) - 1;
    Pack<float, kHeld> held;
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      const uint32_t line = lesser(line_of(k), last);
      const uint32_t depth = lesser(first_depth + depth_of(k), kDepth - 1);
      held[k] = __ldg(lines + line * line_stride + depth * depth_stride);
    }
    return held;
  }

  ORTWELD_INLINE void share(const Pack<float, kHeld>& held, int first_depth, auto& tile) const {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      const bool is_inside = kDepth % kStep == 0 || first_depth + depth_of(k) < kDepth;
      tile[depth_of(k)][line_of(k)] = is_inside ? held[k] : 0.0f;
    }
  }
};

using Left = Factor<kTileRows, kLeftIsDenseInDepth>;
using Right = Factor<kTileColumns, kRightIsDenseInDepth>;

ORTWELD_INLINE Left left_of(const Arguments& a, int64_t batch) {
  const Matrices& all = a.operands[kProduct];
  return {static_cast<const float*>(all.data) + all.offset_of(batch), all.row_stride,
          all.column_stride};
}

ORTWELD_INLINE Right right_of(const Arguments& a, int64_t batch) {
  const Matrices& all = a.operands[greater(kOperands - 1, 0)];
  return {static_cast<const float*>(all.data) + all.offset_of(batch), all.column_stride,
          all.row_stride};
}

ORTWELD_INLINE float add_term(float sum, float of_row, float of_column) {
  const float difference = of_row - of_column;
  return kSubtracts ? fmaf(difference, difference, sum) : fmaf(of_row, of_column, sum);
}

// Every sum has the same order, so equal points give equal scores.
ORTWELD_INLINE void multiply(const Left& left, const Right& right, int64_t first_row,
                             int64_t end_row, int64_t first_column, int64_t end_column,
                             float (&sums)[kRows][kEach]) {
  __shared__ __align__(16) float lefts[kStep][kTileRows + 4];
  __shared__ float rights[kStep][kTileColumns + 2];
  const int own_rows = threadIdx.x / kLanes * kRows;
  auto next_lefts = left.fetch(first_row, end_row, 0);
  auto next_rights = right.fetch(first_column, end_column, 0);
#pragma unroll 1
  for (int first = 0; first < kDepth; first += kStep) {
    __syncthreads();
    left.share(next_lefts, first, lefts);
    right.share(next_rights, first, rights);
    __syncthreads();
    if (first + kStep < kDepth) {
      next_lefts = left.fetch(first_row, end_row, first + kStep);
      next_rights = right.fetch(first_column, end_column, first + kStep);
    }
    if (first_row + own_rows >= end_row) continue;
#pragma unroll
    for (int depth = 0; depth < kStep; ++depth) {
      const auto of_rows = Pack<float, kRows>::load(lefts[depth], own_rows);
#pragma unroll
      for (int k = 0; k < kEach; ++k) {
        const float of_column = rights[depth][k * kLanes + lane_number()];
#pragma unroll
        for (int row = 0; row < kRows; ++row)
          sums[row][k] = add_term(sums[row][k], of_rows[row], of_column);
      }
    }
  }
}

// A run's best ranks, in order over the warp's lanes.
struct Best {
  static constexpr int kSlots = greater((kCount + kLanes - 1) / kLanes, 1);  // in a lane
  static constexpr int kLast = greater(kCount - 1, 0);

  Rank ranks[kSlots] = {};

  ORTWELD_INLINE void begin(const SelectionHeader&, int64_t) {}

  ORTWELD_INLINE void take(const float (&scores)[kEach], uint32_t column, uint32_t end,
                           bool is_first) {
    Rank offers[kEach];
#pragma unroll
    for (int k = 0; k < kEach; ++k, column += kLanes)
      offers[k] = column < end ? rank_of(key_of(scores[k], kWantsLargest), scores[k], column) : 0;
    offer(offers, is_first);
  }

  ORTWELD_INLINE void offer(Rank (&offers)[kEach], bool is_first) {
    if (kSlots == 1 && is_first) start_with_maxima(offers);
    Rank least = last_kept();
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      unsigned lanes = __ballot_sync(kWholeWarp, offers[k] > least);
      if (lanes == 0) continue;
#pragma unroll 1
      for (; lanes != 0; lanes &= lanes - 1)
        insert(__shfl_sync(kWholeWarp, offers[k], __ffs(lanes) - 1));
      least = last_kept();
    }
  }

  ORTWELD_INLINE void end(const SelectionHeader& header, int64_t run) const {
    if (header.segments == 1) return write(header, run);
    for_each([&](int place, Rank rank) { header.run_ranks[run * kCount + place] = rank; });
  }

  ORTWELD_INLINE void write(const SelectionHeader& header, int64_t row) const {
    for_each([&](int place, Rank rank) {
      if (header.values) header.values[row * kCount + place] = score_of(rank, kWantsLargest);
      if (header.indices) header.indices[row * kCount + place] = column_of(rank);
    });
  }

 private:
  ORTWELD_INLINE void for_each(auto visit) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int place = lane_number() * kSlots + slot;
      if (place < kCount) visit(place, ranks[slot]);
    }
  }

  ORTWELD_INLINE Rank last_kept() const {
    return __shfl_sync(kWholeWarp, ranks[kLast % kSlots], kLast / kSlots);
  }

  ORTWELD_INLINE void insert(Rank rank) {
    Rank before = __shfl_up_sync(kWholeWarp, ranks[kSlots - 1], 1);
    if (lane_number() == 0) before = rank;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const Rank own = ranks[slot];
      ranks[slot] = greater(own, lesser(rank, before));
      before = own;
    }
  }

  // A bitonic sort of each lane's best offer costs a few insertions, and spares dozens.
  ORTWELD_INLINE void start_with_maxima(Rank (&offers)[kEach]) {
    Rank own = 0;
#pragma unroll
    for (int k = 0; k < kEach; ++k) own = greater(own, offers[k]);
#pragma unroll
    for (int k = 0; k < kEach; ++k) offers[k] = offers[k] == own ? 0 : offers[k];
#pragma unroll
    for (int span = 2; span <= kLanes; span *= 2) {
#pragma unroll
      for (int distance = span / 2; distance > 0; distance /= 2) {
        const Rank other = __shfl_xor_sync(kWholeWarp, own, distance);
        const bool wants_better = !(lane_number() & distance) == !(lane_number() & span);
        own = (other > own) == wants_better ? other : own;
      }
    }
    ranks[0] = own;
  }
};

// A warp makes one list of those of a row's runs.
ORTWELD_INLINE void merge_runs(const SelectionHeader& header) {
  const int64_t row = (int64_t(blockIdx.x) * kThreads + threadIdx.x) / kLanes;
  if (row * header.columns >= header.space.count) return;
  const int64_t count = header.segments * kCount;
  Best best;
  for (int64_t first = 0; first < count; first += kTileColumns) {
    Rank offers[kEach];
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      const int64_t place = first + k * kLanes + lane_number();
      offers[k] = place < count ? header.run_ranks[row * count + place] : 0;
    }
    best.offer(offers, first == 0);
  }
  best.write(header, row);
}

// Where a run's true pairs have their last coordinate.
ORTWELD_INLINE int64_t* column_list(const SelectionHeader& header, int64_t run) {
  return header.indices + (header.space.rank - 1) * header.total + header.run_starts[run];
}

// Those of a run's pairs that one thread writes.
struct Share {
  uint32_t first, end, step;
};

// The other coordinates are the same for all of a run's pairs.
ORTWELD_INLINE void write_rows(const SelectionHeader& header, int64_t run, int64_t* columns,
                               Share share) {
  int64_t rest = run / header.segments;
  int64_t* line = columns;
#pragma unroll 1
  for (int axis = int(header.space.rank) - 2; axis >= 0; --axis) {
    line -= header.total;
    const int64_t coordinate = rest % header.space.sizes[axis];
    for (uint32_t k = share.first; k < share.end; k += share.step) line[k] = coordinate;
    rest /= header.space.sizes[axis];
  }
}

// A first launch counts each run's true pairs, and a second finds them again and writes them.
template <bool kWrites>
struct Trues {
  int64_t* columns = nullptr;
  uint32_t count = 0;

  ORTWELD_INLINE void begin(const SelectionHeader& header, int64_t run) {
    if (kWrites) columns = column_list(header, run);
  }

  ORTWELD_INLINE void take(const Bool (&flags)[kEach], uint32_t column, uint32_t end, bool) {
#pragma unroll
    for (int k = 0; k < kEach; ++k, column += kLanes) {
      const bool is_true = column < end && flags[k] != 0;
      const unsigned lanes = __ballot_sync(kWholeWarp, is_true);
      if (kWrites && is_true) columns[count + __popc(lanes & ((1u << lane_number()) - 1))] = column;
      count += __popc(lanes);
    }
  }

  ORTWELD_INLINE void end(const SelectionHeader& header, int64_t run) const {
    if (!kWrites && lane_number() == 0) header.run_starts[run] = count;
    if (kWrites && count > 0)
      write_rows(header, run, columns, {uint32_t(lane_number()), count, kLanes});
  }
};

template <class Scores, class Keeper>
ORTWELD_INLINE void select(const Arguments& a) {
  const SelectionHeader& header = a.header;
  const uint32_t segments = uint32_t(header.segments);
  const uint32_t row_tiles = uint32_t(ceil_div(header.rows, kTileRows));
  const uint32_t segment = blockIdx.x % segments;
  const int64_t batch = blockIdx.x / segments / row_tiles;
  const int64_t block_row = int64_t(blockIdx.x / segments % row_tiles) * kTileRows;
  const int64_t first_row = block_row + threadIdx.x / kLanes * kRows;
  const int rows = int(greater<int64_t>(lesser<int64_t>(header.rows - first_row, kRows), 0));
  const uint32_t begin = uint32_t(segment * header.segment_length);
  const uint32_t end = uint32_t(lesser<int64_t>(begin + header.segment_length, header.columns));
  const auto run_of = [&](int row) {
    return (batch * header.rows + first_row + row) * segments + segment;
  };

  const Scores scores_at{a, batch};
  const Left left = left_of(a, batch);
  const Right right = right_of(a, batch);
  Keeper keepers[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row < rows) keepers[row].begin(header, run_of(row));
  }
#pragma unroll 1
  for (uint32_t first = begin; first < end; first += kTileColumns) {
    float products[kRows][kEach] = {};
    if constexpr (kDepth > 0) multiply(left, right, block_row, header.rows, first, end, products);
    if (rows == 0) continue;
    // A place past the end repeats the last one, so that the loads need no branch.
    const uint32_t column = first + lane_number();
    decltype(scores_at(0, 0, 0)) scores[kRows][kEach];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int k = 0; k < kEach; ++k) {
        scores[row][k] = scores_at(first_row + lesser(row, rows - 1),
                                   lesser(column + k * kLanes, end - 1), products[row][k]);
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row < rows) keepers[row].take(scores[row], column, end, first == begin);
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row < rows) keepers[row].end(header, run_of(row));
  }
}

// Such short rows would leave most lanes of a warp idle, so each thread has a row.
template <class Scores, bool kWrites>
ORTWELD_INLINE void select_by_threads(const Arguments& a) {
  const SelectionHeader& header = a.header;
  const int64_t run = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (run * header.columns >= header.space.count) return;
  const int64_t batch = run / header.rows, row = run - batch * header.rows;
  const Scores scores_at{a, batch};
  const Left left = left_of(a, batch);
  const Right right = right_of(a, batch);
  int64_t* columns = nullptr;
  if (kWrites) columns = column_list(header, run);
  uint32_t count = 0;
#pragma unroll 1
  for (uint32_t column = 0; column < header.columns; ++column) {
    float product = 0;
#pragma unroll 4
    for (int depth = 0; depth < kDepth; ++depth)
      product = add_term(product, left.at(row, depth), right.at(column, depth));
    if (scores_at(row, column, product) == 0) continue;
    if (kWrites) columns[count] = column;
    ++count;
  }
  if (!kWrites) header.run_starts[run] = count;
  if (kWrites && count > 0) write_rows(header, run, columns, {0, count, 1});
}

template <class Scores, bool kWrites>
ORTWELD_INLINE void select_trues(const Arguments& a) {
  if constexpr (kTileColumns == kLanes) {
    if (a.header.columns <= kThreadColumns) return select_by_threads<Scores, kWrites>(a);
  }
  select<Scores, Trues<kWrites>>(a);
}

}  // namespace ortweld::cuda

using namespace ortweld;
using namespace ortweld::cuda;
