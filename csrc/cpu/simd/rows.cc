// Planned scatters: one owner per output row adds its updates in order, in registers.
#include "cpu/simd.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

constexpr int kPrefetchDistance = 12;
constexpr int kCacheLine = 64;

// How a tile's messages are made. Each form is a loop of its own, so that it stays branch-free.
enum class Form { plain, scaled, shared_operand, own_operands };

// Narrow values are loaded as bits, which the vectorizer handles better than structs.
template <class T>
using Stored = std::conditional_t<kNarrow<T>, BitsOf<T>, T>;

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

template <class T>
ORTWELD_INLINE const Stored<T>* source_row(const Messages& messages, int64_t position) {
  if (messages.index.data != nullptr) {
    position = messages.index[position * messages.index_stride];
    position += position < 0 ? messages.source_rows : 0;
  }
  return static_cast<const Stored<T>*>(messages.source) + position * messages.source_stride;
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

struct Cell {
  int64_t row, column, operand_column;
  int32_t first_slot, last_slot;
};

template <class T, Reduction kReduction, Form kForm, int kTile>
ORTWELD_INLINE void reduce_tile(const ScatterJob& job, const Cell& cell) {
  const Messages& messages = job.messages;
  const int64_t offset = cell.row * job.width + cell.column;
  const int32_t count = cell.last_slot - cell.first_slot;
  Wide<T> totals[kTile];
  if (job.data == nullptr || job.data_is_scalar) {
    const Wide<T> value = job.start<T>(job.datum<T>(0), count);
#pragma omp simd
    for (int k = 0; k < kTile; ++k) totals[k] = value;
  } else {
#pragma omp simd
    for (int k = 0; k < kTile; ++k) {
      totals[k] = load<T>(static_cast<const Stored<T>*>(job.data), offset + k);
    }
    if (job.reset_value != nullptr) {
      for (int k = 0; k < kTile; ++k) totals[k] = job.start<T>(totals[k], count);
    }
  }

  const Transform<T> transform(messages);
  for (int32_t slot = cell.first_slot; slot < cell.last_slot; ++slot) {
    if (kTile * sizeof(T) >= kCacheLine / 2 && slot < job.plan.count - kPrefetchDistance) {
      const auto* ahead = source_row<T>(messages, job.plan.position(slot + kPrefetchDistance));
      for (int k = 0; k < kTile; k += kCacheLine / sizeof(T))
        __builtin_prefetch(ahead + cell.column + k);
    }
    const int64_t position = job.plan.position(slot);
    const Stored<T>* x = source_row<T>(messages, position) + cell.column;
    const Stored<T>* y = nullptr;
    Wide<T> shared = 1;
    if (kForm != Form::plain && messages.operand != nullptr) {
      y = static_cast<const Stored<T>*>(messages.operand) + position * messages.operand_stride +
          cell.operand_column;
      shared = load<T>(y, 0);
    }
#pragma omp simd
    for (int k = 0; k < kTile; ++k) {
      Wide<T> message = load<T>(x, k);
      if constexpr (kForm == Form::scaled) message = round_to<T>(message * shared);
      if constexpr (kForm == Form::shared_operand) message = transform(message, shared);
      if constexpr (kForm == Form::own_operands) message = transform(message, load<T>(y, k));
      totals[k] = reduce(kReduction, totals[k], message);
    }
  }

  if (job.divide_by_count) {
    const Wide<T> divisor = counted<T>(count);
#pragma omp simd
    for (int k = 0; k < kTile; ++k) totals[k] = round_to<T>(totals[k]) / divisor;
  }
  Stored<T>* out = static_cast<Stored<T>*>(job.output) + offset;
#pragma omp simd
  for (int k = 0; k < kTile; ++k) out[k] = store<T>(totals[k]);
}

template <class T, Reduction kReduction, Form kForm, int kTile, int... kSmaller>
ORTWELD_INLINE void reduce_tiles(const ScatterJob& job, Cell& cell, int64_t end) {
  for (; cell.column + kTile <= end; cell.column += kTile) {
    if constexpr (kForm == Form::own_operands) cell.operand_column = cell.column;
    reduce_tile<T, kReduction, kForm, kTile>(job, cell);
  }
  if constexpr (sizeof...(kSmaller) > 0) {
    reduce_tiles<T, kReduction, kForm, kSmaller...>(job, cell, end);
  }
}

// By value: the compiler can then tell that stores to the output leave the job alone.
template <class T, Reduction kReduction, Form kForm>
void reduce_rows(const ScatterJob job, Range rows, Range columns) {
  const bool has_heads =
      kForm != Form::plain && kForm != Form::own_operands && job.messages.operand;
  const int64_t run = has_heads ? job.messages.operand_run : job.width;
  const int64_t first_head = columns.begin / run;
  const bool keeps_untouched_rows = job.data == job.output && !job.data_is_scalar;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    Cell cell{row, columns.begin, first_head, job.plan.begin(row), job.plan.begin(row + 1)};
    if (keeps_untouched_rows && cell.first_slot == cell.last_slot) continue;
    for (int64_t head = first_head; cell.column < columns.end; ++head) {
      const int64_t end = lesser(columns.end, (head + 1) * run);
      cell.operand_column = head;
      // Only the common cases are worth the compile time of every tile size.
      if constexpr (kSame<Wide<T>, float> && kReduction != Reduction::mul) {
        reduce_tiles<T, kReduction, kForm, 64, 32, 16, 4, 1>(job, cell, end);
      } else {
        reduce_tiles<T, kReduction, kForm, 16, 1>(job, cell, end);
      }
    }
  }
}

template <class T>
void mean_rows(const ScatterJob& job, Range rows, Range columns) {
  constexpr int kTile = 16;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int32_t first = job.plan.begin(row), last = greater(first, job.plan.begin(row + 1));
    for (int64_t column = columns.begin; column < columns.end; column += kTile) {
      const int64_t n = lesser<int64_t>(kTile, columns.end - column), at = row * job.width + column;
      typename Mean<T>::Total totals[kTile];
      for (int k = 0; k < n; ++k) totals[k] = Mean<T>::promote(job.datum<T>(at + k));
      for (int32_t slot = first; slot < last; ++slot) {
        const Stored<T>* x = source_row<T>(job.messages, job.plan.position(slot)) + column;
        for (int k = 0; k < n; ++k) totals[k] += Mean<T>::promote(load<T>(x, k));
      }
      T* out = static_cast<T*>(job.output) + at;
      for (int k = 0; k < n; ++k) out[k] = Mean<T>::finish(totals[k], last - first);
    }
  }
}

template <class T>
void keep_last(const ScatterJob& job, Range rows, Range columns) {
  const int64_t n = columns.end - columns.begin;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t at = row * job.width + columns.begin;
    T* out = static_cast<T*>(job.output) + at;
    const int32_t last = job.plan.begin(row + 1);
    if (job.plan.begin(row) < last) {
      memcpy(out, source_row<T>(job.messages, job.plan.position(last - 1)) + columns.begin,
             n * sizeof(T));
    } else if (job.data_is_scalar) {
      const T value = job.datum<T>(0);
      for (int64_t k = 0; k < n; ++k) out[k] = value;
    } else if (job.data != job.output) {
      memcpy(out, static_cast<const T*>(job.data) + at, n * sizeof(T));
    }
  }
}

template <class T, Reduction kReduction>
void reduce_in_form(const ScatterJob& job, Range rows, Range columns) {
  const Messages& messages = job.messages;
  if (!messages.transformed()) return reduce_rows<T, kReduction, Form::plain>(job, rows, columns);
  if constexpr (kFloating<Wide<T>>) {
    if (messages.operand != nullptr && messages.operand_run == 1) {
      return reduce_rows<T, kReduction, Form::own_operands>(job, rows, columns);
    }
    if constexpr (kReduction == Reduction::add) {
      if (messages.combine == Combine::mul && messages.activation == Activation::none) {
        return reduce_rows<T, kReduction, Form::scaled>(job, rows, columns);
      }
    }
    reduce_rows<T, kReduction, Form::shared_operand>(job, rows, columns);
  }
}

void reduce_any(const ScatterJob& job, Range rows, Range columns) {
  if (job.reduction == Reduction::none) {
    return visit_bits(job.type, [&](auto tag) { keep_last<decltype(tag)>(job, rows, columns); });
  }
  visit_reducible(job.type, [&](auto tag) {
    using T = decltype(tag);
    switch (job.reduction) {
      case Reduction::add:
        return reduce_in_form<T, Reduction::add>(job, rows, columns);
      case Reduction::mul:
        return reduce_in_form<T, Reduction::mul>(job, rows, columns);
      case Reduction::max:
        return reduce_in_form<T, Reduction::max>(job, rows, columns);
      case Reduction::min:
        return reduce_in_form<T, Reduction::min>(job, rows, columns);
      default:
        return mean_rows<T>(job, rows, columns);
    }
  });
}

// Gathers the table's entries a block at a time, so that the arithmetic vectorizes at any width.
template <class T, NormalizeJob::Step kStep>
void normalize_as(NormalizeJob job, Range positions) {
  constexpr int kBlock = 512;
  job.step = kStep;
  const Wide<T> epsilon = widen(*static_cast<const T*>(job.epsilon));
  int64_t position = positions.begin, column = 0;
  for (int64_t at = position * job.width, end = positions.end * job.width; at < end; at += kBlock) {
    const int n = int(lesser<int64_t>(kBlock, end - at));
    Wide<T> entries[kBlock];
    for (int k = 0; k < n;) {
      const int64_t row = normalize(job.index[position], job.rows);
      const int length = int(lesser<int64_t>(n - k, job.width - column));
      const auto* entry = static_cast<const Stored<T>*>(job.table) + row * job.width + column;
      for (int j = 0; j < length; ++j) entries[k + j] = row < 0 ? 0 : load<T>(entry, j);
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
