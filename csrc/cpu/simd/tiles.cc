// What row programs need beyond elementwise loops: moving, folding and scattering a tile of rows.
#include "cpu/simd.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

constexpr int kCacheLine = 64;

// Rows are short, so fixed pieces beat the loops that the compiler and the C library set up for
// long ones. Calls piece.operator()<kLength>(first) until `length` is covered.
template <int kLength, class Piece>
ORTWELD_INLINE void in_pieces(int length, Piece&& piece, int first = 0) {
  for (; first + kLength <= length; first += kLength) piece.template operator()<kLength>(first);
  if constexpr (kLength > 1) {
    if (first < length) in_pieces<kLength / 4>(length, piece, first);
  }
}

ORTWELD_INLINE void copy_bytes(char* to, const char* from, int bytes) {
  in_pieces<kCacheLine>(bytes, [&]<int kLength>(int k) { memcpy(to + k, from + k, kLength); });
}

template <int kBytes>
void gather_small(char* out, const char* table, const int64_t* rows, int n) {
  for (int k = 0; k < n; ++k) memcpy(out + k * kBytes, table + rows[k] * kBytes, kBytes);
}

void gather(char* out, const char* table, const int64_t* rows, int n, int bytes) {
  if (bytes == 4) return gather_small<4>(out, table, rows, n);
  if (bytes == 8) return gather_small<8>(out, table, rows, n);
  if (bytes == 12) return gather_small<12>(out, table, rows, n);
  if (bytes == 16) return gather_small<16>(out, table, rows, n);
  const int distance = lesser(n, kLookAhead);
  for (int k = 0; k < n; ++k, out += bytes) {
    const char* ahead = table + rows[k + distance] * bytes;
    for (int j = 0; j < bytes; j += kCacheLine) __builtin_prefetch(ahead + j);
    copy_bytes(out, table + rows[k] * bytes, bytes);
  }
}

void place(char* table, const char* in, const int64_t* rows, int n, int bytes) {
  for (int k = 0; k < n; ++k, in += bytes) copy_bytes(table + rows[k] * bytes, in, bytes);
}

template <class T>
void move_runs(void* to, const void* from, int n, const Runs& runs) {
  const int length = runs.length, to_size = runs.to_size, from_size = runs.from_size;
  const bool repeats = runs.repeats;
  for (const auto [to_first, from_first] : runs.firsts) {
    T* __restrict out = static_cast<T*>(to) + to_first;
    const T* in = static_cast<const T*>(from) + from_first;
    if (length == 1) {
      for (int k = 0; k < n; ++k) out[k * to_size] = in[k * from_size];
      continue;
    }
    for (int k = 0; k < n; ++k, out += to_size, in += from_size) {
      if (repeats) {
        const T value = *in;
        in_pieces<16>(length, [&]<int kLength>(int first) {
#pragma omp simd
          for (int j = 0; j < kLength; ++j) out[first + j] = value;
        });
      } else {
        in_pieces<16>(length,
                      [&]<int kLength>(int j) { memcpy(out + j, in + j, kLength * sizeof(T)); });
      }
    }
  }
}

MoveLoop move(DType type) {
  return visit_bits(type, [](auto tag) -> MoveLoop { return move_runs<decltype(tag)>; });
}

template <class F, int kLength, class T>
void fold_short(T* __restrict out, const T* in, int n) {
  for (int k = 0; k < n; ++k) {
    T total = in[k * kLength];
    for (int j = 1; j < kLength; ++j) total = F::combine(total, in[k * kLength + j]);
    out[k] = total;
  }
}

// The lane count is part of the order of summation, so it is the same for every instruction set.
template <class F, class T>
void fold_long(T* __restrict out, const T* in, int n, int length) {
  constexpr int kLanes = 8, kGroup = 32;
  for (int first = 0; first < n; first += kGroup) {
    const int group = lesser(kGroup, n - first);
    T partial[kGroup * kLanes];
    for (int k = 0; k < group; ++k, in += length) {
      T lanes[kLanes];
      memcpy(lanes, in, sizeof(lanes));
      int j = kLanes;
      for (; j + kLanes <= length; j += kLanes) {
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane)
          lanes[lane] = F::combine(lanes[lane], in[j + lane]);
      }
      memcpy(partial + k * kLanes, lanes, sizeof(lanes));
      for (int lane = 0; j + lane < length; ++lane) {
        partial[k * kLanes + lane] = F::combine(partial[k * kLanes + lane], in[j + lane]);
      }
    }
    fold_short<F, kLanes>(out + first, partial, group);
  }
}

template <Fold kFold, class T>
void fold_axis(void* to, const void* from, int outer, int length, int inner) {
  using F = Folder<kFold, T>;
  T* __restrict out = static_cast<T*>(to);
  const T* in = static_cast<const T*>(from);
  if (inner == 1 && length >= 8) return fold_long<F>(out, in, outer, length);
  if (inner == 1 && length == 2) return fold_short<F, 2>(out, in, outer);
  if (inner == 1 && length == 3) return fold_short<F, 3>(out, in, outer);
  if (inner == 1 && length == 4) return fold_short<F, 4>(out, in, outer);
  for (int k = 0; k < outer; ++k, out += inner, in += length * inner) {
    in_pieces<16>(inner, [&]<int kLength>(int first) {
      T totals[kLength];
      memcpy(totals, in + first, sizeof(totals));
      for (int j = 1; j < length; ++j) {
#pragma omp simd
        for (int i = 0; i < kLength; ++i)
          totals[i] = F::combine(totals[i], in[j * inner + first + i]);
      }
      memcpy(out + first, totals, sizeof(totals));
    });
  }
}

template <class T>
void average_axis(void* to, const void* from, int outer, int length, int inner) {
  fold_axis<Fold::sum, T>(to, from, outer, length, inner);
  for (int k = 0; k < outer * inner; ++k) static_cast<T*>(to)[k] /= T(length);
}

AxisFoldLoop fold(Fold kind, DType type) {
  return visit_type(type, [&](auto tag) -> AxisFoldLoop {
    using T = Wide<decltype(tag)>;
    if constexpr (kFloating<T>) {
      if (kind == Fold::mean) return average_axis<T>;
    }
    if (kind == Fold::max) return fold_axis<Fold::max, T>;
    if (kind == Fold::min) return fold_axis<Fold::min, T>;
    return fold_axis<Fold::sum, T>;
  });
}

template <class T, Reduction kReduction>
void accumulate_rows(void* table, int64_t first_row, const int64_t* rows, const void* values, int n,
                     int width) {
  const T* in = static_cast<const T*>(values);
  if (width == 1) {
    for (int k = 0; k < n; ++k) {
      T& total = static_cast<T*>(table)[rows[k] - first_row];
      total = reduce(kReduction, total, in[k]);
    }
    return;
  }
  for (int k = 0; k < n; ++k, in += width) {
    T* __restrict totals = static_cast<T*>(table) + (rows[k] - first_row) * width;
    in_pieces<16>(width, [&]<int kLength>(int first) {
      T* total = totals + first;
      const T* update = in + first;
#pragma omp simd
      for (int j = 0; j < kLength; ++j) total[j] = reduce(kReduction, total[j], update[j]);
    });
  }
}

AccumulateLoop accumulate(Reduction reduction, DType type) {
  AccumulateLoop loop = nullptr;
  visit_reducible(type, [&](auto tag) {
    using T = Wide<decltype(tag)>;
    loop = accumulate_rows<T, Reduction::add>;
    if (reduction == Reduction::mul) loop = accumulate_rows<T, Reduction::mul>;
    if (reduction == Reduction::max) loop = accumulate_rows<T, Reduction::max>;
    if (reduction == Reduction::min) loop = accumulate_rows<T, Reduction::min>;
  });
  return loop;
}

void start(const OwnedRows& owned) {
  visit_reducible(owned.scatter.type, [&](auto tag) {
    using T = decltype(tag);
    const RowTarget& target = owned.target;
    const int width = owned.width;
    const int64_t count = (owned.rows.end - owned.rows.begin) * width;
    auto* totals = static_cast<Wide<T>*>(owned.totals);
    const T* from = static_cast<const T*>(target.start);
    if (target.start_is_scalar) {
      const Wide<T> value = widen(*from);
      for (int64_t k = 0; k < count; ++k) totals[k] = value;
    } else {
      from += owned.rows.begin * width;
      for (int64_t k = 0; k < count; ++k) totals[k] = widen(from[k]);
    }
    if (target.reset_value == nullptr) return;
    const Wide<T> value = widen(*static_cast<const T*>(target.reset_value));
    const Reduction reset = owned.scatter.reset;
    for (int64_t row = owned.rows.begin; row < owned.rows.end; ++row, totals += width) {
      if (owned.plan.begin(row) >= owned.plan.begin(row + 1)) continue;
      for (int k = 0; k < width; ++k) totals[k] = reduce(reset, totals[k], value);
    }
  });
}

void finish(const OwnedRows& owned) {
  visit_reducible(owned.scatter.type, [&](auto tag) {
    using T = decltype(tag);
    const int width = owned.width;
    auto* totals = static_cast<Wide<T>*>(owned.totals);
    if constexpr (kFloating<Wide<T>>) {
      if (owned.scatter.reduction == Reduction::mean) {
        for (int64_t row = owned.rows.begin; row < owned.rows.end; ++row) {
          const Wide<T> divisor = counted<T>(owned.plan.begin(row + 1) - owned.plan.begin(row));
          Wide<T>* total = totals + (row - owned.rows.begin) * width;
          for (int k = 0; k < width; ++k) total[k] = round_to<T>(total[k]) / divisor;
        }
      }
    }
    if constexpr (kNarrow<T>) {
      auto* out = static_cast<BitsOf<T>*>(owned.target.data) + owned.rows.begin * width;
      const int64_t count = (owned.rows.end - owned.rows.begin) * width;
      for (int64_t k = 0; k < count; ++k) out[k] = T::narrow(totals[k]).bits;
    }
  });
}

}  // namespace

extern const TileLoops kTiles{gather, place, move, fold, accumulate, start, finish};

}  // namespace ortweld::cpu::ORTWELD_ISA
