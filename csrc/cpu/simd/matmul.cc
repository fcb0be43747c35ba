// Matrix products that read 16-bit weights where they lie and widen them on the way.
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/simd/vectors.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

constexpr int kLanes = kRegisterBytes / sizeof(float);

using Vector = float __attribute__((vector_size(4 * kLanes)));

// A tile of kTileRows x kTileColumns sums fills 12 registers; its panel of `b` stays in L1.
constexpr int kTileRows = kProductRows, kTileColumns = 2 * kLanes, kDepth = 192;

template <class T>
ORTWELD_INLINE float element(const T* values, int64_t k) {
  if constexpr (kNarrow<T>) {
    return T{reinterpret_cast<const uint16_t*>(values)[k]}.widen();
  } else {
    return values[k];
  }
}

template <class T>
ORTWELD_INLINE Vector load(const T* values) {
  Vector vector;
  if constexpr (kSame<T, float>) {
    memcpy(&vector, values, sizeof(vector));
#if defined(__AVX512F__)
  } else if constexpr (kSame<T, BFloat16>) {
    const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values));
    vector = Vector(_mm512_maskz_slli_epi32(0xffff, _mm512_maskz_cvtepu16_epi32(0xffff, bits), 16));
#elif defined(__AVX2__)
  } else if constexpr (kSame<T, BFloat16>) {
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(values));
    vector = Vector(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
#endif
  } else {
    float lanes[kLanes];
    for (int k = 0; k < kLanes; ++k) lanes[k] = element(values, k);
    memcpy(&vector, lanes, sizeof(vector));
  }
  return vector;
}

ORTWELD_INLINE void store(float* values, Vector vector) { memcpy(values, &vector, sizeof(vector)); }

using Panel = float[kDepth][kTileColumns];

// Widens b[depths, columns] into panels, padded with zeros.
template <class T>
void pack(const MatMulJob& job, Range depths, Range columns, Panel* panels) {
  const T* b = static_cast<const T*>(job.b);
  const int depth = int(depths.end - depths.begin), width = int(columns.end - columns.begin);
  const int whole = width / kTileColumns;
  if (width % kTileColumns != 0) memset(panels[whole], 0, sizeof(Panel));
  if (job.transpose_b) {
    for (int j = 0; j < width; ++j) {
      const T* column = b + (columns.begin + j) * job.k + depths.begin;
      float* out = &panels[j / kTileColumns][0][j % kTileColumns];
#pragma GCC unroll 8
      for (int d = 0; d < depth; ++d) out[d * kTileColumns] = element(column, d);
    }
    return;
  }
  for (int d = 0; d < depth; ++d) {
    const T* row = b + (depths.begin + d) * job.n + columns.begin;
    for (int j = 0; j < width; j += 32) __builtin_prefetch(row + 16 * job.n + j);
    for (int j = 0; j < whole * kTileColumns; j += kLanes) {
      store(&panels[j / kTileColumns][d][j % kTileColumns], load(row + j));
    }
    for (int j = whole * kTileColumns; j < width; ++j) {
      panels[whole][d][j % kTileColumns] = element(row, j);
    }
  }
}

struct Tile {
  const float* a;
  int64_t a_stride;
  float* out;
  int64_t out_stride;
  int depth, width;
  bool accumulates;
};

template <int kRows>
void multiply_tile(const Tile& tile, const Panel& panel, int rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_tile<kRows - 1>(tile, panel, rows);
  }
  Vector left[kRows] = {}, right[kRows] = {};
#pragma GCC unroll 4
  for (int d = 0; d < tile.depth; ++d) {
    const Vector b0 = load(panel[d]), b1 = load(panel[d] + kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const float a = tile.a[r * tile.a_stride + d];
      left[r] += a * b0;
      right[r] += a * b1;
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    float* out = tile.out + r * tile.out_stride;
    if (tile.width == kTileColumns) {
      store(out, tile.accumulates ? left[r] + load(out) : left[r]);
      store(out + kLanes, tile.accumulates ? right[r] + load(out + kLanes) : right[r]);
    } else {
      float sums[kTileColumns];
      store(sums, left[r]);
      store(sums + kLanes, right[r]);
      for (int j = 0; j < tile.width; ++j) out[j] = tile.accumulates ? out[j] + sums[j] : sums[j];
    }
  }
}

template <class T>
void panels_of(const MatMulJob& job, const float* a, Range rows, Range columns) {
  alignas(64) Panel panels[kMaxPanelColumns / kTileColumns];
  for (int64_t depth = 0; depth < job.k; depth += kDepth) {
    const Range depths{depth, lesser(job.k, depth + kDepth)};
    pack<T>(job, depths, columns, panels);
    for (int64_t column = columns.begin; column < columns.end; column += kTileColumns) {
      for (int64_t row = rows.begin; row < rows.end; row += kTileRows) {
        const Tile tile{a + row * job.k + depth,
                        job.k,
                        job.output + row * job.n + column,
                        job.n,
                        int(depths.end - depth),
                        int(lesser<int64_t>(kTileColumns, columns.end - column)),
                        depth > 0};
        multiply_tile<kTileRows>(tile, panels[(column - columns.begin) / kTileColumns],
                                 int(lesser<int64_t>(kTileRows, rows.end - row)));
      }
    }
  }
}

// Memory delivers several distant runs at once about half as fast again as it does one. So the
// loops below take their rows of `b` from this many parts of their range.
constexpr int kRuns = 4;

// How far ahead they prefetch. The hardware's own prefetch stops at each page.
template <class T>
constexpr int kAhead = 2048 / sizeof(T);

// Calls step<kRuns>(first, spacing) to cover the range, and step<1> for what is left over.
template <class Step>
ORTWELD_INLINE void in_runs(Range range, Step step) {
  const int64_t spacing = (range.end - range.begin) / kRuns;
  for (int64_t k = 0; k < spacing; ++k) step.template operator()<kRuns>(range.begin + k, spacing);
  for (int64_t k = range.begin + kRuns * spacing; k < range.end; ++k)
    step.template operator()<1>(k, 0);
}

template <class T>
void dots_of(const MatMulJob& job, const float* a, Range columns) {
  in_runs(columns, [&]<int kCount>(int64_t column, int64_t spacing) {
    const T* b = static_cast<const T*>(job.b) + column * job.k;
    const int64_t apart = spacing * job.k;
    for (int64_t row = 0; row < job.m; ++row) {
      const float* x = a + row * job.k;
      Vector left[kCount] = {}, right[kCount] = {};
      int64_t d = 0;
      for (; d + 2 * kLanes <= job.k; d += 2 * kLanes) {
#pragma GCC unroll 4
        for (int r = 0; r < kCount; ++r) {
          __builtin_prefetch(b + r * apart + d + kAhead<T>);
          left[r] += load(x + d) * load(b + r * apart + d);
          right[r] += load(x + d + kLanes) * load(b + r * apart + d + kLanes);
        }
      }
#pragma GCC unroll 4
      for (int r = 0; r < kCount; ++r) {
        const Vector lanes = left[r] + right[r];
        float sum = 0;
        for (int k = 0; k < kLanes; ++k) sum += lanes[k];
        for (int64_t k = d; k < job.k; ++k) sum += x[k] * element(b, r * apart + k);
        job.output[row * job.n + column + r * spacing] = sum;
      }
    }
  });
}

template <class T>
void stream_of(const MatMulJob& job, const float* a, Range depths, Range columns, float* partial) {
  const int64_t n = job.n;
  for (int64_t row = 0; row < job.m; ++row) {
    memset(partial + row * n + columns.begin, 0, (columns.end - columns.begin) * sizeof(float));
  }
  in_runs(depths, [&]<int kCount>(int64_t depth, int64_t spacing) {
    const T* b = static_cast<const T*>(job.b) + depth * n;
    const int64_t apart = spacing * n, end = columns.end;
    for (int64_t row = 0; row < job.m; ++row) {
      float x[kCount];
      for (int r = 0; r < kCount; ++r) x[r] = a[row * job.k + depth + r * spacing];
      float* out = partial + row * n;
      int64_t j = columns.begin;
      for (; j + 2 * kLanes <= end; j += 2 * kLanes) {
        Vector left = load(out + j), right = load(out + j + kLanes);
#pragma GCC unroll 4
        for (int r = 0; r < kCount; ++r) {
          __builtin_prefetch(b + r * apart + j + kAhead<T>);
          left += x[r] * load(b + r * apart + j);
          right += x[r] * load(b + r * apart + j + kLanes);
        }
        store(out + j, left);
        store(out + j + kLanes, right);
      }
      for (; j < end; ++j) {
        for (int r = 0; r < kCount; ++r) out[j] += x[r] * element(b, r * apart + j);
      }
    }
  });
}

// kColumns columns of a product's rows, straight from `b`. Each sum is made in the order of k.
template <int kRows, int kColumns>
void small_columns(float* out, const float* a, const float* b, int m, int k, int n) {
  constexpr int kLength = lesser(kColumns, kLanes), kCount = kColumns / kLength;
  using Part = typename VectorOf<float, kLength>::Type;
  for (; m >= kRows; m -= kRows, a += kRows * k, out += kRows * n) {
    Part sums[kRows][kCount] = {};
    for (int d = 0; d < k; ++d) {
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int j = 0; j < kCount; ++j)
          sums[r][j] += a[r * k + d] * reinterpret_cast<const Part*>(b + d * n)[j];
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int j = 0; j < kCount; ++j) reinterpret_cast<Part*>(out + r * n)[j] = sums[r][j];
    }
  }
  if constexpr (kRows > 1) {
    if (m > 0) small_columns<ceil_div(kRows, 3), kColumns>(out, a, b, m, k, n);
  }
}

// Only AVX-512 has the registers for four vectors a row.
template <int kColumns = (kLanes == 16 ? 4 : 2) * kLanes>
void small_from(int first, float* out, const float* a, const float* b, int m, int k, int n) {
  for (; first + kColumns <= n; first += kColumns)
    small_columns<kProductRows, kColumns>(out + first, a, b + first, m, k, n);
  if constexpr (kColumns > 1) {
    if (first < n) small_from<kColumns / 2>(first, out, a, b, m, k, n);
  }
}

void small(float* out, const float* a, const float* b, int m, int k, int n) {
  small_from(0, out, a, b, m, k, n);
}

#define ORTWELD_BY_TYPE(loop)                                    \
  [](const MatMulJob& job, auto... arguments) {                  \
    job.type == DType::bf16  ? loop<BFloat16>(job, arguments...) \
    : job.type == DType::f16 ? loop<Float16>(job, arguments...)  \
                             : loop<float>(job, arguments...);   \
  }

}  // namespace

extern const MatMulLoops kMatMul{ORTWELD_BY_TYPE(panels_of), ORTWELD_BY_TYPE(dots_of),
                                 ORTWELD_BY_TYPE(stream_of), small};

}  // namespace ortweld::cpu::ORTWELD_ISA
