// Matrix products that read 16-bit weights where they lie and widen them on the way.
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/simd.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vector = float __attribute__((vector_size(4 * kLanes)));

// A tile of kTileRows x kTileColumns sums fills 12 registers; its panel of `b` stays in L1.
constexpr int kTileRows = 6, kTileColumns = 2 * kLanes, kDepth = 192;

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

// Far enough ahead to cover the latency of memory.
constexpr int kPrefetchBytes = 2048;

template <class T>
void dots_of(const MatMulJob& job, const float* a, Range columns) {
  constexpr int kSums = 4;
  for (int64_t column = columns.begin; column < columns.end; ++column) {
    const T* b = static_cast<const T*>(job.b) + column * job.k;
    for (int64_t row = 0; row < job.m; ++row) {
      const float* x = a + row * job.k;
      Vector sums[kSums] = {};
      int64_t d = 0;
      for (; d + kSums * kLanes <= job.k; d += kSums * kLanes) {
        __builtin_prefetch(b + d + kPrefetchBytes / sizeof(T));
#pragma GCC unroll 4
        for (int s = 0; s < kSums; ++s)
          sums[s] += load(x + d + s * kLanes) * load(b + d + s * kLanes);
      }
      const Vector lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      float sum = 0;
      for (int k = 0; k < kLanes; ++k) sum += lanes[k];
      for (; d < job.k; ++d) sum += x[d] * element(b, d);
      job.output[row * job.n + column] = sum;
    }
  }
}

template <class T, int kRowsOfB>
ORTWELD_INLINE void add_rows(const MatMulJob& job, const float* a, int64_t depth, Range columns,
                             float* partial) {
  const T* b = static_cast<const T*>(job.b) + depth * job.n;
  const int64_t n = job.n;
  for (int64_t row = 0; row < job.m; ++row) {
    float x[kRowsOfB];
    for (int d = 0; d < kRowsOfB; ++d) x[d] = a[row * job.k + depth + d];
    float* out = partial + row * n;
    int64_t j = columns.begin;
    for (; j + 2 * kLanes <= columns.end; j += 2 * kLanes) {
      Vector left = load(out + j), right = load(out + j + kLanes);
#pragma GCC unroll 4
      for (int d = 0; d < kRowsOfB; ++d) {
        __builtin_prefetch(b + (d + kRowsOfB) * n + j);
        left += x[d] * load(b + d * n + j);
        right += x[d] * load(b + d * n + j + kLanes);
      }
      store(out + j, left);
      store(out + j + kLanes, right);
    }
    for (; j < columns.end; ++j) {
      for (int d = 0; d < kRowsOfB; ++d) out[j] += x[d] * element(b, d * n + j);
    }
  }
}

template <class T>
void stream_of(const MatMulJob& job, const float* a, Range depths, Range columns, float* partial) {
  for (int64_t row = 0; row < job.m; ++row) {
    memset(partial + row * job.n + columns.begin, 0, (columns.end - columns.begin) * sizeof(float));
  }
  int64_t depth = depths.begin;
  for (; depth + 4 <= depths.end; depth += 4) add_rows<T, 4>(job, a, depth, columns, partial);
  for (; depth < depths.end; ++depth) add_rows<T, 1>(job, a, depth, columns, partial);
}

#define ORTWELD_BY_TYPE(loop)                                    \
  [](const MatMulJob& job, auto... arguments) {                  \
    job.type == DType::bf16  ? loop<BFloat16>(job, arguments...) \
    : job.type == DType::f16 ? loop<Float16>(job, arguments...)  \
                             : loop<float>(job, arguments...);   \
  }

}  // namespace

extern const MatMulLoops kMatMul{ORTWELD_BY_TYPE(panels_of), ORTWELD_BY_TYPE(dots_of),
                                 ORTWELD_BY_TYPE(stream_of)};

}  // namespace ortweld::cpu::ORTWELD_ISA
