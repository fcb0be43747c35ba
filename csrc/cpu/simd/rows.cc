// Planned scatters: one owner per output row adds its updates in order, in registers.
#include "cpu/simd.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

constexpr int kPrefetchDistance = 12;
constexpr int kCacheLine = 64;

template <class T>
ORTWELD_INLINE Wide<T> load(const Stored<T>* values, int64_t k) {
  return widen(T{values[k]});
}

template <class T>
ORTWELD_INLINE Stored<T> store(Wide<T> x) {
  if constexpr (kNarrow<T>) {
    return T::narrow(x).bits;
  } else {
    return x;
  }
}

template <int kCount, class T>
ORTWELD_INLINE void prefetch(const T* values) {
  for (size_t k = 0; k < kCount; k += kCacheLine / sizeof(T)) __builtin_prefetch(values + k);
}

// Messages::transform, with selects in place of its branches.
template <class T>
struct Transform {
  explicit Transform(const Messages& messages)
      : multiplies(messages.combine != Combine::add),
        clamps(messages.activation == Activation::relu),
        slope(messages.activation == Activation::leaky_relu ? messages.slope : 1) {}

  ORTWELD_INLINE Wide<T> operator()(Wide<T> x, Wide<T> y) const {
    x = round_to<T>(blend(multiplies, x * y, x + y));
    return x < 0 ? blend(clamps, Wide<T>(0), round_to<T>(x * slope)) : x;
  }

  bool multiplies, clamps;
  Wide<T> slope;
};

// The part of a job that one task computes.
struct Task {
  const ScatterJob& job;
  SourceRows sources;
  Range rows, columns;
};

// Columns of one row that share an operand value, or have one each.
struct Cell {
  int64_t column, operand_column;
  int32_t first_slot, last_slot;
};

// Adds a cell's messages to `totals`, kTile columns at a time for as long as they fit.
template <class T, Reduction kReduction, Form kForm, int kTile, int... kSmaller>
ORTWELD_INLINE void add_messages(const Task& task, Cell cell, Wide<T>* totals, int width) {
  const Messages& messages = task.job.messages;
  const Plan plan = task.job.plan;
  const SourceRows sources = task.sources;
  const Transform<T> transform(messages);
  const int64_t stride = messages.source_stride, operand_stride = messages.operand_stride;
  for (; width >= kTile; width -= kTile, totals += kTile, cell.column += kTile) {
    const auto* source = static_cast<const Stored<T>*>(messages.source) + cell.column;
    const auto* operand = static_cast<const Stored<T>*>(messages.operand);
    const int64_t operand_column = kForm == Form::own_operands ? cell.column : cell.operand_column;
    Wide<T> tile[kTile];
#pragma omp simd
    for (int k = 0; k < kTile; ++k) tile[k] = totals[k];
    for (int32_t slot = cell.first_slot; slot < cell.last_slot; ++slot) {
      if constexpr (kTile >= 16) {
        const int32_t ahead = lesser(slot + kPrefetchDistance, plan.count - 1);
        prefetch<kTile>(source + sources[ahead] * stride);
        if constexpr (kForm == Form::scaled || kForm == Form::own_operands) {
          prefetch<kForm == Form::scaled ? 1 : kTile>(
              operand + plan.position(ahead) * operand_stride + operand_column);
        }
      }
      const Stored<T>* x = source + sources[slot] * stride;
      const int64_t y = plan.position(slot) * operand_stride + operand_column;
      const bool shares = kForm == Form::scaled || (kForm == Form::shared_operand && operand);
      const Wide<T> shared = shares ? load<T>(operand, y) : 1;
#pragma omp simd
      for (int k = 0; k < kTile; ++k) {
        Wide<T> message = load<T>(x, k);
        if constexpr (kForm == Form::scaled) message = round_to<T>(message * shared);
        if constexpr (kForm == Form::shared_operand) message = transform(message, shared);
        if constexpr (kForm == Form::own_operands)
          message = transform(message, load<T>(operand, y + k));
        tile[k] = reduce(kReduction, tile[k], message);
      }
    }
#pragma omp simd
    for (int k = 0; k < kTile; ++k) totals[k] = tile[k];
  }
  if constexpr (sizeof...(kSmaller) > 0) {
    if (width > 0) add_messages<T, kReduction, kForm, kSmaller...>(task, cell, totals, width);
  }
}

template <class T>
using AddMessages = void (*)(const Task&, const Cell&, Wide<T>*, int);

// Only the common cases are worth the compile time of every tile size.
template <class T, Reduction kReduction, Form kForm>
void add_in_tiles(const Task& task, const Cell& cell, Wide<T>* totals, int width) {
  if constexpr (kSame<Wide<T>, float> && kReduction != Reduction::mul) {
    add_messages<T, kReduction, kForm, 64, 32, 16, 4, 1>(task, cell, totals, width);
  } else {
    add_messages<T, kReduction, kForm, 16, 1>(task, cell, totals, width);
  }
}

template <class T, Reduction kReduction>
AddMessages<T> loop_for(Form form) {
  if constexpr (kFloating<Wide<T>>) {
    if (form == Form::own_operands) return add_in_tiles<T, kReduction, Form::own_operands>;
    if (form == Form::shared_operand) return add_in_tiles<T, kReduction, Form::shared_operand>;
    if (form == Form::scaled) return add_in_tiles<T, Reduction::add, Form::scaled>;
  }
  return add_in_tiles<T, kReduction, Form::plain>;
}

template <class T>
void reduce_rows(const Task& task, AddMessages<T> add) {
  constexpr int kSpan = 1024;
  const ScatterJob job = task.job;  // a copy, which stores to the output cannot alias
  const bool has_heads = job.messages.operand != nullptr && job.form() != Form::own_operands;
  const int64_t run = has_heads ? job.messages.operand_run : job.width;
  const bool is_uniform = job.data == nullptr || job.data_is_scalar;
  Wide<T> staged[kNarrow<T> ? kSpan : 1];
  for (int64_t first = task.columns.begin; first < task.columns.end; first += kSpan) {
    const int width = int(lesser<int64_t>(kSpan, task.columns.end - first));
    const int64_t first_head = first / run;
    for (int64_t row = task.rows.begin; row < task.rows.end; ++row) {
      Cell cell{first, first_head, job.plan.begin(row), job.plan.begin(row + 1)};
      const int32_t count = cell.last_slot - cell.first_slot;
      if (count == 0 && job.data == job.output && !is_uniform) continue;
      const int64_t offset = row * job.width + first;
      Stored<T>* out = static_cast<Stored<T>*>(job.output) + offset;
      Wide<T>* totals = kNarrow<T> ? staged : reinterpret_cast<Wide<T>*>(out);

      if (is_uniform) {
        const Wide<T> value = job.start<T>(job.datum<T>(0), count);
        for (int k = 0; k < width; ++k) totals[k] = value;
      } else {
        const auto* data = static_cast<const Stored<T>*>(job.data) + offset;
#pragma omp simd
        for (int k = 0; k < width; ++k) totals[k] = load<T>(data, k);
        for (int k = 0; job.reset_value != nullptr && k < width; ++k)
          totals[k] = job.start<T>(totals[k], count);
      }
      for (; count > 0 && cell.column < first + width; ++cell.operand_column) {
        const int64_t end = lesser(first + width, (cell.operand_column + 1) * run);
        add(task, cell, totals + (cell.column - first), int(end - cell.column));
        cell.column = end;
      }
      if (job.divide_by_count) {
        const Wide<T> divisor = counted<T>(count);
        for (int k = 0; k < width; ++k) totals[k] = round_to<T>(totals[k]) / divisor;
      }
      if constexpr (kNarrow<T>) {
        for (int k = 0; k < width; ++k) out[k] = store<T>(totals[k]);
      }
    }
  }
}

template <class T>
void mean_rows(const Task& task) {
  constexpr int kTile = 16;
  const ScatterJob& job = task.job;
  const auto* source = static_cast<const Stored<T>*>(job.messages.source);
  for (int64_t row = task.rows.begin; row < task.rows.end; ++row) {
    const int32_t first = job.plan.begin(row), last = greater(first, job.plan.begin(row + 1));
    for (int64_t column = task.columns.begin; column < task.columns.end; column += kTile) {
      const int64_t n = lesser<int64_t>(kTile, task.columns.end - column),
                    at = row * job.width + column;
      typename Mean<T>::Total totals[kTile];
      for (int k = 0; k < n; ++k) totals[k] = Mean<T>::promote(job.datum<T>(at + k));
      for (int32_t slot = first; slot < last; ++slot) {
        const Stored<T>* x = source + task.sources[slot] * job.messages.source_stride + column;
        for (int k = 0; k < n; ++k) totals[k] += Mean<T>::promote(load<T>(x, k));
      }
      T* out = static_cast<T*>(job.output) + at;
      for (int k = 0; k < n; ++k) out[k] = Mean<T>::finish(totals[k], last - first);
    }
  }
}

template <class T>
void keep_last(const Task& task) {
  const ScatterJob& job = task.job;
  const int64_t n = task.columns.end - task.columns.begin;
  const T* source = static_cast<const T*>(job.messages.source) + task.columns.begin;
  for (int64_t row = task.rows.begin; row < task.rows.end; ++row) {
    const int64_t at = row * job.width + task.columns.begin;
    T* out = static_cast<T*>(job.output) + at;
    const int32_t last = job.plan.begin(row + 1);
    if (job.plan.begin(row) < last) {
      memcpy(out, source + task.sources[last - 1] * job.messages.source_stride, n * sizeof(T));
    } else if (job.data_is_scalar) {
      const T value = job.datum<T>(0);
      for (int64_t k = 0; k < n; ++k) out[k] = value;
    } else if (job.data != job.output) {
      memcpy(out, static_cast<const T*>(job.data) + at, n * sizeof(T));
    }
  }
}

void reduce_any(const ScatterJob& job, SourceRows sources, Range rows, Range columns) {
  const Task task{job, sources, rows, columns};
  using enum Reduction;
  if (job.reduction == none) {
    return visit_bits(job.type, [&](auto tag) { keep_last<decltype(tag)>(task); });
  }
  visit_reducible(job.type, [&](auto tag) {
    using T = decltype(tag);
    if (job.reduction == mean) return mean_rows<T>(task);
    reduce_rows<T>(task, job.reduction == add   ? loop_for<T, add>(job.form())
                         : job.reduction == mul ? loop_for<T, mul>(job.form())
                         : job.reduction == max ? loop_for<T, max>(job.form())
                                                : loop_for<T, min>(job.form()));
  });
}

// Gathers the table's entries a block at a time, so that the arithmetic vectorizes at any width.
template <class T, NormalizeJob::Step kStep>
void normalize_as(NormalizeJob job, Range positions) {
  job.step = kStep;
  const Wide<T> epsilon = widen(*static_cast<const T*>(job.epsilon));
  int64_t position = positions.begin, column = 0;
  for (int64_t at = position * job.width, end = positions.end * job.width; at < end; at += kBlock) {
    const int n = int(lesser<int64_t>(kBlock, end - at));
    Wide<T> entries[kBlock];
    for (int k = 0; k < n;) {
      // Only a model with a forged plan gets this far with a bad index.
      const int64_t row = greater<int64_t>(normalize(job.index[position], job.rows), 0);
      const int length = int(lesser<int64_t>(n - k, job.width - column));
      const auto* entry = static_cast<const Stored<T>*>(job.table) + row * job.width + column;
      int j = 0;
      for (; j + 4 <= length; j += 4) {
        for (int lane = 0; lane < 4; ++lane) entries[k + j + lane] = load<T>(entry, j + lane);
      }
      for (; j < length; ++j) entries[k + j] = load<T>(entry, j);
      k += length;
      if ((column += length) == job.width) column = 0, ++position;
    }
    const auto* values = static_cast<const Stored<T>*>(job.values) + at;
    auto* out = static_cast<Stored<T>*>(job.output) + at;
#pragma omp simd
    for (int k = 0; k < n; ++k)
      out[k] = store<T>(job.apply<T>(load<T>(values, k), entries[k], epsilon));
  }
}

void normalize_any(const NormalizeJob& job, Range positions) {
  visit_reducible(job.type, [&](auto tag) {
    using T = decltype(tag);
    using enum NormalizeJob::Step;
    if constexpr (kFloating<Wide<T>>) {
      job.step == divide ? normalize_as<T, divide>(job, positions)
                         : normalize_as<T, exp_of_difference>(job, positions);
    }
  });
}

}  // namespace

extern const RowLoops kRows{reduce_any, normalize_any};

}  // namespace ortweld::cpu::ORTWELD_ISA
