// What row programs need beyond elementwise loops: moving and reducing a tile of rows.
#include "cpu/simd/vectors.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

void gather(char* out, int64_t out_stride, TableRows from, int n, int bytes) {
  const int ahead = from.distance(bytes);
  const auto copy_columns = [=]<int kBytes>(int first) {
    for (int k = 0; k < n; ++k) {
      prefetch<kBytes>(from[k + ahead] + first);
      char* to = out + k * out_stride + first;
      if constexpr (kBytes < kCacheLine) {
        memcpy(to, from[k] + first, kBytes);
      } else {
        copy<kBytes>(to, from[k] + first);
      }
    }
  };
  if (bytes == sizeof(float)) return copy_columns.operator()<sizeof(float)>(0);
  if (bytes == 3 * sizeof(float)) return copy_columns.operator()<3 * sizeof(float)>(0);
  in_pieces<512, 2>(bytes, copy_columns);
}

// With kLength 0, the length is that given.
template <class F, int kLength, class T>
void reduce_short(T* __restrict out, const T* in, int n, int given_length = 0) {
  const int length = kLength > 0 ? kLength : given_length;
  for (int k = 0; k < n; ++k) {
    T total = in[k * length];
    for (int j = 1; j < length; ++j) total = F::combine(total, in[k * length + j]);
    out[k] = total;
  }
}

// Folds `length` vectors that lie `stride` elements apart.
template <Fold kFold, int kLength, class T>
ORTWELD_INLINE void reduce_vectors(T* out, const T* in, int length, int stride) {
  constexpr int kStep = lesser<int>(kLength, kRegisterBytes / sizeof(T));
  using Element = std::conditional_t<kFold == Fold::sum, op::Wrapping<T>, T>;
  using Vector = typename VectorOf<Element, kStep>::Type;
  for (int k = 0; k < kLength; k += kStep) {
    Vector total = *reinterpret_cast<const Vector*>(in + k);
    for (int j = 1; j < length; ++j) {
      const Vector x = *reinterpret_cast<const Vector*>(in + j * stride + k);
      if constexpr (kFold == Fold::sum) total += x;
      if constexpr (kFold == Fold::max) total = (x > total) | (x != x) ? x : total;
      if constexpr (kFold == Fold::min) total = (x < total) | (x != x) ? x : total;
    }
    *reinterpret_cast<Vector*>(out + k) = total;
  }
}

// The lane count is part of the order of summation, so it is the same for every instruction set.
template <Fold kFold, class T>
void reduce_long(T* __restrict out, const T* in, int n, int length) {
  using F = Folder<kFold, T>;
  constexpr int kLanes = kSumLanes, kGroup = 64;
  const int whole = length / kLanes * kLanes;
  for (int first = 0; first < n; first += kGroup) {
    const T* rows = in + first * length;
    const int group = lesser(kGroup, n - first);
    T lanes[kGroup * kLanes];
    for (int k = 0; k < group; ++k)
      reduce_vectors<kFold, kLanes>(lanes + k * kLanes, rows + k * length, length / kLanes, kLanes);
    for (int j = whole; j < length; ++j) {
      for (int k = 0; k < group; ++k)
        lanes[k * kLanes] = F::combine(lanes[k * kLanes], rows[k * length + j]);
    }
    reduce_short<F, kLanes>(out + first, lanes, group);
  }
}

// In the widest vectors that a line holds. Its last vector may overlap the one before.
template <Fold kFold, int kLength, class T>
void reduce_lines(T* out, const T* in, int outer, int length, int inner) {
  if constexpr (kLength > 2) {
    if (inner < kLength) return reduce_lines<kFold, kLength / 2>(out, in, outer, length, inner);
  }
  for (int k = 0; k < outer; ++k, out += inner, in += length * inner) {
    for (int next = 0; next < inner; next += kLength) {
      const int first = lesser(next, inner - kLength);
      reduce_vectors<kFold, kLength>(out + first, in + first, length, inner);
    }
  }
}

template <Fold kFold, class T>
void reduce_axis(void* to, const void* from, int outer, int length, int inner) {
  using F = Folder<kFold, T>;
  T* __restrict out = static_cast<T*>(to);
  const T* in = static_cast<const T*>(from);
  if (inner > 1) return reduce_lines<kFold, 16>(out, in, outer, length, inner);
  if (length >= kSumLanes) return reduce_long<kFold>(out, in, outer, length);
  if (length == 2) return reduce_short<F, 2>(out, in, outer);
  if (length == 3) return reduce_short<F, 3>(out, in, outer);
  if (length == 4) return reduce_short<F, 4>(out, in, outer);
  reduce_short<F, 0>(out, in, outer, length);
}

template <class T>
void average_axis(void* to, const void* from, int outer, int length, int inner) {
  reduce_axis<Fold::sum, T>(to, from, outer, length, inner);
  for (int k = 0; k < outer * inner; ++k) static_cast<T*>(to)[k] /= T(length);
}

ReduceAxisLoop fold(Fold kind, DType type) {
  return visit_type(type, [&](auto tag) -> ReduceAxisLoop {
    using T = Wide<decltype(tag)>;
    if constexpr (kFloating<T>) {
      if (kind == Fold::mean) return average_axis<T>;
    }
    if (kind == Fold::max) return reduce_axis<Fold::max, T>;
    if (kind == Fold::min) return reduce_axis<Fold::min, T>;
    return reduce_axis<Fold::sum, T>;
  });
}

ORTWELD_INLINE void dot_lanes(float* lanes, const float* a, const float* b, int length) {
  constexpr int kStep = lesser<int>(kSumLanes, kRegisterBytes / sizeof(float));
  using Vector = VectorOf<float, kStep>::Type;
  const auto product = [&](int j) {
    return *reinterpret_cast<const Vector*>(a + j) * *reinterpret_cast<const Vector*>(b + j);
  };
  const int whole = length / kSumLanes * kSumLanes;
  for (int k = 0; k < kSumLanes; k += kStep) {
    Vector total = product(k);
#pragma GCC unroll 8
    for (int j = kSumLanes; j < whole; j += kSumLanes) total += product(j + k);
    *reinterpret_cast<Vector*>(lanes + k) = total;
  }
  for (int j = whole; j < length; ++j) lanes[0] += a[j] * b[j];
}

// With kLength 0, the length is that given.
template <int kLength>
void dot_runs(float* out, TableRows a, TableRows b, int n, int outer, int given_length) {
  constexpr int kGroup = 64;
  const int length = kLength > 0 ? kLength : given_length;
  const int64_t width = outer * length;
  const auto run_of = [&](TableRows factor, int k, int first) {
    prefetch(factor[k + factor.distance(width * sizeof(float))] + first * sizeof(float),
             length * sizeof(float));
    return reinterpret_cast<const float*>(factor[k]) + first;
  };
  float lanes[kGroup * kSumLanes];
  for (int k = 0, first = 0, left = n * outer; left > 0; left -= kGroup, out += kGroup) {
    const int group = lesser(kGroup, left);
    for (int j = 0; j < group; ++j) {
      dot_lanes(lanes + j * kSumLanes, run_of(a, k, first), run_of(b, k, first), length);
      if ((first += length) == width) first = 0, ++k;
    }
    reduce_short<Folder<Fold::sum, float>, kSumLanes>(out, lanes, group);
  }
}

// At these lengths, a loop's own steps would take longer than its arithmetic.
void dot(float* out, TableRows a, TableRows b, int n, int outer, int length) {
  if (length == 16) return dot_runs<16>(out, a, b, n, outer, length);
  if (length == 32) return dot_runs<32>(out, a, b, n, outer, length);
  if (length == 64) return dot_runs<64>(out, a, b, n, outer, length);
  if (length == 128) return dot_runs<128>(out, a, b, n, outer, length);
  dot_runs<0>(out, a, b, n, outer, length);
}

}  // namespace

extern const TileLoops kTiles{gather, fold, dot};

}  // namespace ortweld::cpu::ORTWELD_ISA
