// The loops of every scatter, whether it is a node of its own or a store of a row kernel.
#include "cpu/simd/vectors.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

// Negative for an index outside [-limit, limit). Signs vectorize where 64-bit comparisons do not.
ORTWELD_INLINE int64_t range_sign(int64_t index, int64_t limit) {
  return int64_t((uint64_t(index) + limit) | (limit - 1 - uint64_t(index)));
}

bool are_in_range(IndexArray index, Range entries, int64_t limit) {
  return visit_index(index, [=](const auto* values) {
    int64_t signs = 0;
    for (int64_t k = entries.begin; k < entries.end; ++k) signs |= range_sign(values[k], limit);
    return signs >= 0;
  });
}

// Positions that lie `period` apart are neighbours along this axis.
struct Sweep {
  int axis;
  int64_t period;
};

// The axis that gives a batch the longest loops. The last one may have a few positions.
Sweep longest_sweep(const Destinations& to) {
  Sweep best{to.rank - 1, 1};
  const auto length = [&](Sweep sweep) {
    return lesser(to.sizes[sweep.axis], Batch::kCapacity / sweep.period);
  };
  for (Sweep sweep = best; sweep.axis > 0 && sweep.period < Batch::kCapacity;) {
    sweep.period *= to.sizes[sweep.axis--];
    if (length(sweep) > length(best)) best = sweep;
  }
  return best;
}

// Finds the rows of n positions of a sweep, from `first` on. Negative if an index is out of range.
template <class Index>
ORTWELD_INLINE int64_t sweep_rows(const Index* index, const Destinations& to, Sweep sweep,
                                  int64_t first, int64_t n, int64_t* __restrict rows) {
  const auto [index_offset, base_row] = to.locate(first);
  const int64_t index_step = to.index_strides[sweep.axis];
  const int64_t row_step = to.row_strides[sweep.axis];
  int64_t signs = 0;
  const auto offset = [&](int64_t k, int component) {
    const int64_t entry = index[index_offset + k * index_step + component];
    const int64_t limit = to.limits[component];
    signs |= range_sign(entry, limit);
    return op::mul(entry + (entry >> 63 & limit), to.steps[component]);
  };
  for (int64_t k = 0; k < n; ++k)
    rows[k * sweep.period] = op::add(base_row + k * row_step, to.components > 0 ? offset(k, 0) : 0);
  for (int component = 1; component < to.components; ++component) {
    for (int64_t k = 0; k < n; ++k)
      rows[k * sweep.period] = op::add(rows[k * sweep.period], offset(k, component));
  }
  return signs;
}

// The usual index has one row number for each position, and this loop vectorizes.
template <class Index>
ORTWELD_INLINE bool find_listed_rows(const Index* index, int64_t n, int64_t limit,
                                     int64_t* __restrict rows) {
  int64_t signs = 0;
  for (int64_t k = 0; k < n; ++k) {
    const int64_t entry = index[k];
    signs |= range_sign(entry, limit);
    rows[k] = entry + (entry < 0 ? limit : 0);
  }
  return signs >= 0;
}

bool find_rows(const Destinations& to, Range positions, int64_t* rows) {
  const bool is_list = to.rank == 1 && to.index_strides[0] == 1 && to.row_strides[0] == 0;
  if (is_list && to.components == 1 && to.steps[0] == 1) {
    return visit_index(to.index, [&](const auto* index) {
      return find_listed_rows(index + positions.begin, positions.size(), to.limits[0], rows);
    });
  }
  const Sweep sweep = longest_sweep(to);
  const int64_t span = sweep.period * to.sizes[sweep.axis];
  int64_t signs = 0;
  for (int64_t begin = positions.begin, end; begin < positions.end; begin = end) {
    end = lesser(positions.end, (begin / span + 1) * span);
    for (int64_t first = begin; first < lesser(begin + sweep.period, end); ++first) {
      signs |= visit_index(to.index, [&](const auto* index) {
        return sweep_rows(index, to, sweep, first, ceil_div(end - first, sweep.period),
                          rows + (first - positions.begin));
      });
    }
  }
  return signs >= 0;
}

// Passes over long stretches of rows that end at or before `slot`, as sparse updates leave them.
ORTWELD_INLINE int64_t skip_empty_rows(const Plan& plan, int64_t row, int64_t end, int32_t slot) {
  constexpr int kStretch = 16;
  while (row + kStretch < end && plan.begin(row + kStretch) <= slot) row += kStretch;
  return row;
}

void list_slots(const Plan& given, Range rows, Batch& batch) {
  const Plan plan = given;
  const int32_t first = int32_t(batch.first_slot);
  const int n = batch.size;
  const int known = lesser(n + kLookAhead, plan.count - first);
  int32_t differences = 0;
  for (int k = 0; k < known; ++k) {
    const int32_t position = plan.position(first + k);
    batch.positions[k] = position;
    differences |= position ^ (first + k);
  }
  batch.is_in_order = differences == 0;
  for (int k = known; k < n + kLookAhead; ++k) batch.positions[k] = 0;
  const auto fill = [&](int k, int64_t owner) {
#pragma omp simd
    for (int j = 0; j < kLookAhead; ++j) batch.owners[k + j] = owner;
  };
  // Each row writes past its end, so that few rows need a branch on their length. Offsets that fall
  // back, as only forged ones do, leave rows empty.
  int64_t row = rows.begin;
  for (int k = 0; k < n; ++row) {
    row = skip_empty_rows(plan, row, rows.end, first + k);
    const int end = lesser(greater(plan.begin(row + 1) - first, k), n);
    do {
      fill(k, row);
    } while ((k += kLookAhead) < end);
    k = end;
  }
  fill(n, row - 1);
}

template <class T, Reduction kReduction, bool kScaled>
struct Accumulator {
  Totals totals;
  Updates updates;
  int ahead = updates.source.distance(totals.columns.size() * sizeof(T));

  ORTWELD_INLINE Wide<T>* totals_of(int k) const {
    return static_cast<Wide<T>*>(totals.data) +
           (updates.rows[k] - totals.rows.begin) * totals.stride;
  }

  // Adds these columns of update k.
  template <int kLength>
  ORTWELD_INLINE void add(Wide<T>* __restrict sums, int k, int64_t column, int64_t head) const {
    const T* source = reinterpret_cast<const T*>(updates.source[k]) + column;
    Wide<T> scale = 1;
    if constexpr (kScaled) scale = element(reinterpret_cast<const T*>(updates.scales[k]), head);
    constexpr bool kWidens = kNarrow<T> && kLength >= kLanes;
    [[maybe_unused]] float widened[kLength];
    if constexpr (kWidens) {
#pragma GCC unroll 16
      for (int j = 0; j < kLength; j += kLanes) store(widened + j, load(source + j));
    }
#pragma omp simd
    for (int j = 0; j < kLength; ++j) {
      Wide<T> message = kWidens ? Wide<T>(widened[j]) : element(source, j);
      if constexpr (kScaled) message = round_to<T>(message * scale);
      sums[j] = reduce(kReduction, sums[j], message);
    }
  }

  // For short rows, a branch at the end of each run would cost more than their arithmetic. With
  // kWidth 0, the width is that given.
  template <int kWidth>
  ORTWELD_INLINE void add_short_rows(int given_width = 0) const {
    const int width = kWidth > 0 ? kWidth : given_width;
    for (int k = 0; k < updates.n; ++k) {
      Wide<T>* sums = totals_of(k);
      if constexpr (kWidth == 0) __builtin_prefetch(updates.source[k + ahead]);
      int column = 0;
      const auto take = [&]<int kLength> {
        if ((width & kLength) == 0) return;
        add<kLength>(sums + column, k, column, 0);
        column += kLength;
      };
      take.template operator()<16>();
      take.template operator()<8>();
      take.template operator()<4>();
      take.template operator()<2>();
      take.template operator()<1>();
    }
  }

  // Adds the updates from k on that go to one row, in registers, and gives the next update.
  template <int kLength>
  ORTWELD_INLINE int add_run(int k, int64_t column, int64_t head) const {
    Wide<T>* place = totals_of(k) + (column - totals.columns.begin);
    Wide<T> sums[kLength];
#pragma omp simd
    for (int j = 0; j < kLength; ++j) sums[j] = place[j];
    const int64_t row = updates.rows[k];
    do {
      if (ahead > 0) prefetch<kLength * sizeof(T)>(updates.source[k + ahead] + column * sizeof(T));
      if constexpr (kScaled) __builtin_prefetch(updates.scales[k + updates.scales.distance(1)]);
      add<kLength>(sums, k, column, head);
    } while (++k < updates.n && updates.rows[k] == row);
#pragma omp simd
    for (int j = 0; j < kLength; ++j) place[j] = sums[j];
    return k;
  }

  ORTWELD_INLINE void add_runs() const {
    // Only the common cases are worth the compile time of long pieces.
    constexpr int kLongest = kSame<Wide<T>, float> && kReduction != Reduction::mul ? 64 : 16;
    const Range columns = totals.columns;
    const int64_t head_width = kScaled ? updates.head_width : columns.end;
    const int64_t first_head = columns.begin / head_width;
    // The hardware fetches the rest of a longer row.
    const int fetched = int(lesser<int64_t>(columns.size() * sizeof(Wide<T>), 4 * kCacheLine));
    for (int k = 0, next = 0; k < updates.n; k = next) {
      prefetch(totals_of(lesser(k + kLookAhead, updates.n - 1)), fetched);
      for (int64_t head = first_head, column = columns.begin; column < columns.end; ++head) {
        const int64_t end = kScaled ? lesser(columns.end, (head + 1) * head_width) : columns.end;
        in_pieces<kLongest, 2>(
            end, [&]<int kLength>(int64_t first) { next = add_run<kLength>(k, first, head); },
            column);
        column = end;
      }
    }
  }

  // Each update of such a run would wait for the one before it to pass through memory.
  ORTWELD_INLINE bool has_long_runs() const {
    constexpr int kLongRun = 32;
    if (!totals.is_owned || updates.n < kLongRun) return false;
    return updates.rows[updates.n - 1] - updates.rows[0] < updates.n / kLongRun;
  }

  // It works on copies, which stores to the totals cannot alias.
  static void accumulate(const Totals& totals, const Updates& updates) {
    const Accumulator self{totals, updates};
    const int64_t width = totals.columns.end;
    const bool is_wide = width >= (totals.is_owned ? 16 : 32);
    if (is_wide || self.has_long_runs() || (kScaled && updates.head_width < width))
      return self.add_runs();
    if (width == 1) return self.template add_short_rows<1>();
    if (width == 2) return self.template add_short_rows<2>();
    if (width == 4) return self.template add_short_rows<4>();
    if (width == 3) return self.template add_short_rows<3>();
    self.template add_short_rows<0>(int(width));
  }
};

AccumulateLoop accumulate(Reduction reduction, DType type, bool is_scaled) {
  using enum Reduction;
  if (reduction == none) {
    return visit_bits(type, [](auto tag) -> AccumulateLoop {
      return Accumulator<decltype(tag), none, false>::accumulate;
    });
  }
  AccumulateLoop loop = nullptr;
  visit_reducible(type, [&](auto tag) {
    using T = decltype(tag);
    if (reduction == add) loop = Accumulator<T, add, false>::accumulate;
    if (reduction == mul) loop = Accumulator<T, mul, false>::accumulate;
    if (reduction == max) loop = Accumulator<T, max, false>::accumulate;
    if (reduction == min) loop = Accumulator<T, min, false>::accumulate;
    if constexpr (kFloating<Wide<T>>) {
      if (is_scaled) loop = Accumulator<T, add, true>::accumulate;
    }
  });
  return loop;
}

// Calls body(totals, their offset in the target, their number) for each contiguous stretch.
template <class T, class Body>
ORTWELD_INLINE void for_each_stretch(const OwnedRows& owned, Body body) {
  const auto [data, stride, rows, columns, is_owned] = owned.totals;
  auto* totals = static_cast<Wide<T>*>(data);
  if (columns.size() == owned.width)
    return body(totals, rows.begin * owned.width, rows.size() * owned.width);
  for (int64_t row = rows.begin; row < rows.end; ++row, totals += stride)
    body(totals, row * owned.width + columns.begin, columns.size());
}

// Sets each total to change(total, its row's number of updates). It may skip rows that have none.
template <class T, class Change>
ORTWELD_INLINE void change_updated_rows(const OwnedRows& owned, Change change) {
  const auto [data, stride, rows, columns, is_owned] = owned.totals;
  const Plan plan = owned.plan;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    row = skip_empty_rows(plan, row, rows.end, plan.begin(row));
    const int count = plan.begin(row + 1) - plan.begin(row);
    Wide<T>* totals = static_cast<Wide<T>*>(data) + (row - rows.begin) * stride;
    if (columns.size() == 1) {
      *totals = change(*totals, count);
    } else if (count > 0) {
      for (int64_t k = 0; k < columns.size(); ++k) totals[k] = change(totals[k], count);
    }
  }
}

template <class T>
void start_as(const OwnedRows& owned) {
  const RowTarget& target = owned.target;
  const T* start = static_cast<const T*>(target.start);
  for_each_stretch<T>(owned, [&](Wide<T>* totals, int64_t offset, int64_t n) {
    if (target.start_is_scalar) {
      const Wide<T> value = element(start, 0);
      for (int64_t k = 0; k < n; ++k) totals[k] = value;
    } else if (kNarrow<T> || target.start != target.data) {
      for (int64_t k = 0; k < n; ++k) totals[k] = element(start, offset + k);
    }
  });
  if (target.reset_value == nullptr) return;
  const Wide<T> value = element(static_cast<const T*>(target.reset_value), 0);
  change_updated_rows<T>(owned, [=, reset = owned.scatter.reset](Wide<T> total, int count) {
    return blend(count > 0, reduce(reset, total, value), total);
  });
}

template <class T>
void finish_as(const OwnedRows& owned) {
  if (owned.scatter.divides) {
    change_updated_rows<T>(
        owned, [](Wide<T> total, int count) { return round_to<T>(total) / counted<T>(count); });
  }
  if constexpr (kNarrow<T>) {
    auto* out = static_cast<BitsOf<T>*>(owned.target.data);
    for_each_stretch<T>(owned, [=](const float* totals, int64_t offset, int64_t n) {
      for (int64_t k = 0; k < n; ++k) out[offset + k] = T::narrow(totals[k]).bits;
    });
  }
}

void start(const OwnedRows& owned) {
  visit_reducible(owned.scatter.type, [&](auto tag) { start_as<decltype(tag)>(owned); });
}

void finish(const OwnedRows& owned) {
  visit_reducible(owned.scatter.type, [&](auto tag) { finish_as<decltype(tag)>(owned); });
}

}  // namespace

extern const ScatterLoops kScatters{are_in_range, find_rows, list_slots, accumulate, start, finish};

}  // namespace ortweld::cpu::ORTWELD_ISA
