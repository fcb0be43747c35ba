// Matrix products that read 16-bit weights where they lie and widen them on the way.
#include "cpu/simd/packing.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

// A tile's sums fill three quarters of the registers, and its panel of `b` stays in L1.
constexpr int kTileRows = kLanes == 16 ? 12 : kProductRows, kTileColumns = 2 * kLanes, kDepth = 192;
// An odd number of cache lines, so that packed rows do not compete for the same sets.
constexpr int kLeftStride = kDepth + 16;

// A register's worth of a row, with zeros for what lies outside the block.
template <class T>
ORTWELD_INLINE Vector load_padded(const Block& block, int64_t row, int64_t column) {
  const int64_t count = block.columns - column;
  if (row >= block.rows || count <= 0) return Vector{};
  const T* from = reinterpret_cast<const T*>(block.data) + row * block.row_stride +
                  column * block.column_stride;
  if (count >= kLanes && block.column_stride == 1) [[likely]]
    return load(from);
  Stored<T> some[kLanes];
  gather_padded<kLanes>(some, reinterpret_cast<const Stored<T>*>(from), count, block.column_stride);
  return load(reinterpret_cast<const T*>(some));
}

template <class T>
void pack_left(const Block& given, char* packed) {
  const Block block = given;
  const int64_t whole = block.column_stride == 1 ? block.columns / kLanes * kLanes : 0;
  // Rows are multiplied in twos.
  if (block.rows % 2)
    memset(packed + block.rows * kLeftStride * sizeof(float), 0, kDepth * sizeof(float));
  for (int64_t row = 0; row < block.rows; ++row) {
    const T* from = reinterpret_cast<const T*>(block.data) + row * block.row_stride;
    float* out = reinterpret_cast<float*>(packed) + row * kLeftStride;
#pragma GCC unroll 4
    for (int64_t d = 0; d < whole; d += kLanes) store(out + d, load(from + d));
    for (int64_t d = whole; d < block.columns; d += kLanes)
      store(out + d, load_padded<T>(block, row, d));
  }
}

ORTWELD_INLINE int64_t panel_size(int64_t depth) {
  return ceil_div(depth, kLanes) * kLanes * kTileColumns;
}

// Into panels of kTileColumns, each of which has its rows one after another.
template <class T>
void pack_right(const Block& given, char* packed) {
  const Block block = given, flipped = block.flipped();
  const int64_t size = panel_size(block.rows);
  for (int64_t first = 0; first < block.columns; first += kTileColumns) {
    float* panel = reinterpret_cast<float*>(packed) + first / kTileColumns * size;
    if (block.column_stride == 1 && first + kTileColumns <= block.columns) {
      const T* from = reinterpret_cast<const T*>(block.data) + first;
#pragma GCC unroll 4
      for (int64_t d = 0; d < block.rows; ++d, from += block.row_stride) {
        store(panel + d * kTileColumns, load(from));
        store(panel + d * kTileColumns + kLanes, load(from + kLanes));
      }
      continue;
    }
    for (int j = 0; j < kTileColumns; j += kLanes) {
      if (block.row_stride != 1) {
        for (int64_t d = 0; d < block.rows; ++d)
          store(panel + d * kTileColumns + j, load_padded<T>(block, d, first + j));
        continue;
      }
      for (int64_t d = 0; d < block.rows; d += kLanes) {
        Vector lines[kLanes];
        if (d + kLanes <= block.rows && first + j + kLanes <= block.columns) {
          const T* from = reinterpret_cast<const T*>(block.data) + d;
#pragma GCC unroll 16
          for (int k = 0; k < kLanes; ++k)
            lines[k] = load(from + (first + j + k) * block.column_stride);
        } else {
#pragma GCC unroll 1
          for (int k = 0; k < kLanes; ++k) lines[k] = load_padded<T>(flipped, first + j + k, d);
        }
        transpose(lines);
#pragma GCC unroll 16
        for (int k = 0; k < kLanes; ++k) store(panel + (d + k) * kTileColumns + j, lines[k]);
      }
    }
  }
}

constexpr int kDepthPerFetch = 16;

template <int kRows>
void multiply_tile(const PackedProduct& product, const float* a, const float* panel, float* out,
                   int rows, Prefetcher& prefetcher, int lines) {
  if constexpr (kRows > 2) {
    if (rows <= kRows - 2)
      return multiply_tile<kRows - 2>(product, a, panel, out, rows, prefetcher, lines);
  }
  Vector left[kRows] = {}, right[kRows] = {};
  for (const float* last = a + product.depth; a != last;) {
    prefetcher.fetch(lines);
    const float* end = prefetcher.runs > 0 ? lesser(a + kDepthPerFetch, last) : last;
#pragma GCC unroll 4
    for (; a != end; ++a, panel += kTileColumns) {
      const Vector b0 = load(panel), b1 = load(panel + kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        left[r] += a[r * kLeftStride] * b0;
        right[r] += a[r * kLeftStride] * b1;
      }
    }
  }
  const int64_t stride = product.out_stride;
  const bool accumulates = product.accumulates;
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r, out += stride) {
    store(out, accumulates ? left[r] + load(out) : left[r]);
    store(out + kLanes, accumulates ? right[r] + load(out + kLanes) : right[r]);
  }
}

void multiply(const PackedProduct& product) {
  const int64_t tiles = ceil_div(product.rows, kTileRows) * ceil_div(product.columns, kTileColumns);
  Prefetcher prefetcher = product.prefetcher;
  const int lines = prefetcher.lines_per_step(tiles * ceil_div(product.depth, kDepthPerFetch));
  const float* panel = reinterpret_cast<const float*>(product.right);
  for (int column = 0; column < product.columns; column += kTileColumns) {
    for (int row = 0; row < product.rows; row += kTileRows) {
      multiply_tile<kTileRows>(
          product, reinterpret_cast<const float*>(product.left) + row * kLeftStride, panel,
          product.out + row * product.out_stride + column, product.rows - row, prefetcher, lines);
    }
    panel += panel_size(product.depth);
  }
}

void nothing() {}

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

template <int kPiece = kLanes / 2>
ORTWELD_INLINE float sum_of(Vector lanes) {
  lanes += shuffle<Pieces<kPiece, 1>>(lanes, lanes);
  if constexpr (kPiece > 1) return sum_of<kPiece / 2>(lanes);
  return lanes[0];
}

// Calls step<kRows>(first) for groups of rows, which share the work of widening `b`.
template <int kRows, class Step>
ORTWELD_INLINE void in_groups(int64_t row, int64_t m, Step step) {
  // With AVX2, a last group of one or two rows costs nearly as much as one of four.
  constexpr bool kBalances = kLanes == 8;
  for (; row + kRows <= m; row += kRows) {
    if (kBalances && kRows > 4 && (m - row - kRows == 1 || m - row - kRows == 2)) break;
    step.template operator()<kRows>(row);
  }
  if constexpr (kRows > 1) in_groups<greater(kRows - (kBalances ? 1 : 2), 1)>(row, m, step);
}

// kRows rows times kCount columns that lie `apart`. Their results lie `spacing` apart.
template <int kRows, int kCount, class T>
ORTWELD_INLINE void dot_some(const float* a, int64_t a_stride, const T* b, int64_t apart,
                             int64_t depth, float* out, int64_t out_stride, int64_t spacing) {
  // One row alone has too few sums to keep the units busy.
  constexpr int kChains = kRows == 1 ? 2 : 1;
  Vector sums[kRows][kCount][kChains] = {};
  int64_t d = 0;
  for (; d + 2 * kLanes <= depth; d += 2 * kLanes) {
#pragma GCC unroll 8
    for (int k = 0; k < 2 * kCount; ++k) {
      const int r = k % kCount, half = k / kCount;
      if (half == 0) __builtin_prefetch(b + r * apart + d + kAhead<T>);
      const Vector weights = load(b + r * apart + d + half * kLanes);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row)
        sums[row][r][half % kChains] += load(a + row * a_stride + d + half * kLanes) * weights;
    }
  }
#pragma GCC unroll 24
  for (int k = 0; k < kRows * kCount; ++k) {
    const Vector* chains = sums[k / kCount][k % kCount];
    out[k / kCount * out_stride + k % kCount * spacing] =
        sum_of(kChains == 2 ? chains[0] + chains[kChains - 1] : chains[0]);
  }
  for (; d < depth; ++d) {
#pragma GCC unroll 1
    for (int k = 0; k < kRows * kCount; ++k) {
      const int row = k / kCount, r = k % kCount;
      out[row * out_stride + r * spacing] += a[row * a_stride + d] * element(b, r * apart + d);
    }
  }
}

template <class T>
void dots(const Block& given, const float* a, int64_t a_stride, int64_t m, float* out,
          int64_t out_stride) {
  const Block block = given;
  in_runs({0, block.columns}, [&]<int kCount>(int64_t column, int64_t spacing) {
    const T* b = reinterpret_cast<const T*>(block.data) + column * block.column_stride;
    const int64_t apart = spacing * block.column_stride;
    in_groups<kLanes >= 8 ? kProductRows : 2>(0, m, [&]<int kRows>(int64_t row) {
      // Without AVX-512's registers, many rows take the columns in twos.
      constexpr int kAtOnce = kRows * kCount > 2 * kTileRows ? kCount / 2 : kCount;
      for (int k = 0; k < kCount; k += kAtOnce) {
        dot_some<kRows, kAtOnce>(a + row * a_stride, a_stride, b + k * apart, apart, block.rows,
                                 out + row * out_stride + column + k * spacing, out_stride,
                                 spacing);
      }
    });
  });
}

// Adds kCount rows of `b`, which lie `apart`, to each of kRows rows of sums.
template <int kRows, int kCount, class T>
ORTWELD_INLINE void add_some(const float (&x)[kCount][kRows], const T* b, int64_t apart,
                             int64_t ahead, int64_t end, float* out, int64_t out_stride) {
  // So many runs would push each other out of L1.
  constexpr int kLocality = kCount > kRuns ? 2 : 3;
  int64_t j = 0;
  for (; j + kTileColumns <= end; j += kTileColumns) {
    // All loads come before the stores. Intel's cores hold a load up behind a store 4 KB away.
    Vector left[kRows], right[kRows];
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      left[r] = load(out + r * out_stride + j);
      right[r] = load(out + r * out_stride + j + kLanes);
    }
    const T* from = b + j;
#pragma GCC unroll 4
    for (int k = 0; k < kCount; ++k, from += apart) {
      __builtin_prefetch(from + ahead, 0, kLocality);
      if (kCount > kRuns) __builtin_prefetch(from + kTileColumns);
      const Vector b0 = load(from), b1 = load(from + kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        left[r] += x[k][r] * b0;
        right[r] += x[k][r] * b1;
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      store(out + r * out_stride + j, left[r]);
      store(out + r * out_stride + j + kLanes, right[r]);
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int64_t at = j; at < end; ++at) {
      for (int k = 0; k < kCount; ++k)
        out[r * out_stride + at] += x[k][r] * element(b, k * apart + at);
    }
  }
}

// Where arithmetic is the limit, the sums stay in registers for this many neighbouring rows of `b`.
constexpr int kNeighbours = 16;

template <class T>
void stream(const Block& given, const float* a, int64_t a_stride, int64_t m, float* sums,
            int64_t out_stride) {
  const Block block = given;
  for (int64_t row = 0; row < m; ++row)
    memset(sums + row * out_stride, 0, block.columns * sizeof(float));
  const auto add = [&]<int kMostRows, int kCount>(int64_t depth, int64_t spacing, int64_t ahead) {
    const T* b = reinterpret_cast<const T*>(block.data) + depth * block.row_stride;
    in_groups<kMostRows>(0, m, [&]<int kRows>(int64_t first) {
      float x[kCount][kRows];
      for (int k = 0; k < kCount; ++k) {
        for (int r = 0; r < kRows; ++r) x[k][r] = a[(first + r) * a_stride + depth + k * spacing];
      }
      add_some(x, b, spacing * block.row_stride, ahead, block.columns, sums + first * out_stride,
               out_stride);
    });
  };
  int64_t done = 0;
  for (; m > kMemoryBoundRows && done + kNeighbours <= block.rows; done += kNeighbours)
    add.template operator()<lesser(kTileRows, kStreamedRows), kNeighbours>(
        done, 1, kNeighbours * block.row_stride);
  const int64_t ahead = block.row_stride == block.columns
                            ? kAhead<T>
                            : ceil_div(kAhead<T>, block.columns) * block.row_stride;
  in_runs({done, block.rows}, [&]<int kCount>(int64_t depth, int64_t spacing) {
    add.template operator()<kLanes >= 8 ? kMemoryBoundRows : 2, kCount>(depth, spacing, ahead);
  });
}

template <int kLength>
struct PartOf : VectorOf<float, kLength> {};
// The compiler would keep a vector of one element in memory.
template <>
struct PartOf<1> {
  using Type = float;
};

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

// kColumns columns of a product's rows, straight from `b`. Each sum is made in the order of k.
template <int kRows, int kColumns>
void small_columns(float* out, const float* a, const float* b, int m, int k, int n, float scale) {
  constexpr int kLength = lesser(kColumns, kLanes), kCount = kColumns / kLength;
  using Part = typename PartOf<kLength>::Type;
  // One or two rows alone have too few sums to keep the units busy, so 7 and 8 are cut in halves.
  constexpr bool kIsWide = kCount > 1;
  const auto takes = [](int m) {
    return m >= kRows && !(kIsWide && kRows > 4 && (m == 7 || m == 8));
  };
  for (; takes(m); m -= kRows, a += kRows * k, out += kRows * n) {
    Part sums[kRows][kCount] = {};
    for (int d = 0; d < k; ++d) {
      // The rows may come straight from memory, so later ones arrive meanwhile.
      if constexpr (kIsWide) __builtin_prefetch(a + (2 * k + d) * kRows);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int j = 0; j < kCount; ++j) {
          // This is no function, because GCC 14 for aarch64 crashes on a Part as an argument.
          const Part factor = reinterpret_cast<const Part*>(b + d * n)[j];
          // Left to itself, the compiler fuses these only for vectors.
          if constexpr (kHasFma && kLength == 1) {
            sums[r][j] = fmaf(a[r * k + d], factor, sums[r][j]);
          } else {
            sums[r][j] += a[r * k + d] * factor;
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int j = 0; j < kCount; ++j) reinterpret_cast<Part*>(out + r * n)[j] = sums[r][j] * scale;
    }
  }
  if constexpr (kRows > 1) {
    if (m > 0)
      small_columns<kIsWide ? kRows - 1 : ceil_div(kRows, 3), kColumns>(out, a, b, m, k, n, scale);
  }
}

// Only AVX-512 has the registers for four vectors a row.
template <int kColumns = (kLanes == 16 ? 4 : 2) * kLanes>
void small_from(int first, float* out, const float* a, const float* b, int m, int k, int n,
                float scale) {
  for (; first + kColumns <= n; first += kColumns)
    small_columns<kProductRows, kColumns>(out + first, a, b + first, m, k, n, scale);
  if constexpr (kColumns > 1) {
    // One vector that overlaps the last takes less time than several short ones.
    const bool overlaps = kColumns <= kLanes && n - first > kColumns / 2 && n >= kColumns;
    if (overlaps) return small_from<kColumns>(n - kColumns, out, a, b, m, k, n, scale);
    if (first < n) small_from<kColumns / 2>(first, out, a, b, m, k, n, scale);
  }
}

bool are_finite(const float* x, int count) {
  uint32_t most = 0;
  for (int j = 0; j < count; ++j) most = greater(most, bit_cast<uint32_t>(x[j]) << 1);
  return most < 0xff000000;
}

// Whether the arithmetic since the last call read or made a subnormal number, where that is slow.
bool met_subnormals() {
#ifdef __AVX2__
  constexpr unsigned kFlags = _MM_EXCEPT_DENORM | _MM_EXCEPT_UNDERFLOW;
  const unsigned status = _mm_getcsr();
  if (status & kFlags) _mm_setcsr(status & ~kFlags);
  return status & kFlags;
#else
  return false;
#endif
}

// On Intel's processors a subnormal factor or sum takes a hundred times as long, and radial bases
// and saturated gates are full of them. If the first rows have any, a power of two lifts the rest.
void small(float* out, const float* a, const float* b, int m, int k, int n, float* lifted) {
  constexpr float kLift = 0x1p64f;
  const int first = m >= 2 * kProductRows ? kProductRows : m;
  met_subnormals();
  small_from(0, out, a, b, first, k, n, 1);
  a += first * k;
  out += first * n;
  m -= first;
  if (met_subnormals()) {
    for (int j = 0; j < m * k; ++j) lifted[j] = a[j] * kLift;
    small_from(0, out, lifted, b, m, k, n, 1 / kLift);
    if (are_finite(out, m * n)) return;
  }
  small_from(0, out, a, b, m, k, n, 1);
}

#define ORTWELD_BY_TYPE(loop)                                                  \
  [](const Block& block, auto... arguments) {                                  \
    if (block.type == DType::bf16) return loop<BFloat16>(block, arguments...); \
    if (block.type == DType::f16) return loop<Float16>(block, arguments...);   \
    loop<float>(block, arguments...);                                          \
  }

}  // namespace

extern const MatMulLoops kMatMul{
    {"float32", kTileRows, kTileColumns, kLanes, kDepth, kTileColumns, 16, sizeof(float),
     kLeftStride * sizeof(float), ORTWELD_BY_TYPE(pack_left), ORTWELD_BY_TYPE(pack_right), multiply,
     nothing, nothing},
    ORTWELD_BY_TYPE(dots),
    ORTWELD_BY_TYPE(stream),
    small};

}  // namespace ortweld::cpu::ORTWELD_ISA
