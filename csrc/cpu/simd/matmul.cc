// Matrix products that read 16-bit weights where they lie and widen them on the way.
#include "cpu/simd/few_rows.h"

namespace ortweld::cpu::ORTWELD_ISA {
namespace {

// A tile's panel of `b` then stays in L1.
constexpr int kDepth = 192;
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

// A panel of the right factor, as it is packed.
struct PackedPanel {
  const float* data;

  ORTWELD_INLINE Vector operator[](int k) const { return load(data + k * kLanes); }
  ORTWELD_INLINE void advance() { data += kTileColumns; }
};

// One that is read where it lies, and packed on the way for the rows that come later. Its stores
// cost nothing beside the multiplications.
template <class T>
struct UnpackedPanel {
  const T* data;
  int64_t stride;
  float* packed;

  ORTWELD_INLINE Vector operator[](int k) const {
    const Vector vector = load(data + k * kLanes);
    store(packed + k * kLanes, vector);
    return vector;
  }
  ORTWELD_INLINE void advance() {
    data += stride;
    packed += kTileColumns;
  }
};

class Multiplication {
 public:
  explicit Multiplication(const PackedProduct& product)
      : product_(product), prefetcher_(product.prefetcher) {
    const int64_t tiles =
        ceil_div(product.rows, kTileRows) * ceil_div(product.columns, kTileColumns);
    lines_ = prefetcher_.lines_per_step(tiles * ceil_div(product.depth, kDepthPerFetch));
  }

  void rows_from(int row, int column, PackedPanel panel) {
    const int columns = product_.columns - column;
    if (columns <= kMemoryBoundRows && product_.depth >= kLeastDottedDepth)
      return dot_columns(column, panel);
    const bool is_narrow = columns <= kLanes;
    for (; row < product_.rows; row += kTileRows)
      is_narrow ? tile<1>(row, column, panel) : tile<2>(row, column, panel);
  }

  template <int kVectors, int kRows = kTileRows, class Panel>
  [[gnu::noinline]] void tile(int row, int column, const Panel& given) {
    if constexpr (kRows > 2) {
      if (product_.rows - row <= kRows - 2) return tile<kVectors, kRows - 2>(row, column, given);
    }
    Panel panel = given;
    const float* a = reinterpret_cast<const float*>(product_.left) + row * kLeftStride;
    Vector sums[kVectors][kRows] = {};
    const auto step = [&]() __attribute__((always_inline)) {
      const Vector b[] = {panel[0], kVectors > 1 ? panel[1] : Vector{}};
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        sums[0][r] += a[r * kLeftStride] * b[0];
        if constexpr (kVectors > 1) sums[1][r] += a[r * kLeftStride] * b[1];
      }
      ++a;
      panel.advance();
    };
    for (int64_t left = product_.depth / 2; left > 0;) {
      prefetcher_.fetch(lines_);
      int64_t pairs = prefetcher_.runs > 0 ? lesser<int64_t>(kDepthPerFetch / 2, left) : left;
      for (left -= pairs; pairs > 0; --pairs) {
        step();
        step();
      }
    }
    if (product_.depth % 2) step();
    const int64_t stride = product_.out_stride;
    const bool accumulates = product_.accumulates;
    float* out = product_.out + row * stride + column;
#pragma GCC unroll 24
    for (int k = 0; k < kRows * kVectors; ++k) {
      float* to = out + k / kVectors * stride + k % kVectors * kLanes;
      const Vector sum = sums[k % kVectors][k / kVectors];
      store(to, accumulates ? sum + load(to) : sum);
    }
  }

 private:
  static constexpr int kLeastDottedDepth = 8 * kLanes;

  // A last few columns, as of the 49 positions of a small image, would leave most of a vector idle.
  // So their vectors run along the depth.
  [[gnu::noinline]] void dot_columns(int first, PackedPanel panel) {
    const int columns = product_.columns - first;
    float lines[kMemoryBoundRows][kDepth];
    for (int k = 0; k < columns; ++k) {
      for (int d = 0; d < product_.depth; ++d) lines[k][d] = panel.data[d * kTileColumns + k];
    }
    // The rows are the many, and so take the place of weights.
    constexpr int kRowsAtOnce = 64;
    const Block left{product_.left, DType::f32, product_.rows, product_.depth, kLeftStride, 1};
    for (int row = 0; row < product_.rows; row += kRowsAtOnce) {
      const Range rows{row, lesser(product_.rows, row + kRowsAtOnce)};
      float sums[kMemoryBoundRows][kRowsAtOnce];
      dots<float>(left.part(rows, {0, left.columns}).flipped(), lines[0], kDepth, columns, sums[0],
                  kRowsAtOnce);
      for (int r = 0; r < rows.size(); ++r) {
        float* out = product_.out + (row + r) * product_.out_stride + first;
        for (int k = 0; k < columns; ++k)
          out[k] = product_.accumulates ? out[k] + sums[k][r] : sums[k][r];
      }
    }
  }

  const PackedProduct& product_;
  Prefetcher prefetcher_;
  int lines_;
};

void multiply(const PackedProduct& product) {
  Multiplication multiplication(product);
  const float* panel = reinterpret_cast<const float*>(product.right);
  for (int column = 0; column < product.columns; column += kTileColumns) {
    multiplication.rows_from(0, column, {panel});
    panel += panel_size(product.depth);
  }
}

template <class T>
void multiply_unpacked(const Block& right, const PackedProduct& product, char* panel) {
  Multiplication multiplication(product);
  float* packed = reinterpret_cast<float*>(panel);
  for (int column = 0; column < product.columns; column += kTileColumns) {
    const Block some =
        right.part({0, right.rows}, {column, lesser(product.columns, column + kTileColumns)});
    const bool is_plain = some.column_stride == 1 && some.columns == kTileColumns;
    if (is_plain) {
      const T* data = reinterpret_cast<const T*>(some.data);
      multiplication.tile<2>(0, column, UnpackedPanel<T>{data, some.row_stride, packed});
    } else {
      pack_right<T>(some, panel);
    }
    multiplication.rows_from(is_plain ? kTileRows : 0, column, {packed});
  }
}

void nothing() {}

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

// Whether any is so near 0 that it or its products may be subnormal.
bool has_tiny(const float* x, int count) {
  const uint32_t limit = bit_cast<uint32_t>(0x1p-100f) << 1;
  uint32_t first = limit, second = limit;
  // Each minimum waits for the one before, so the two halves have their own.
  for (int j = 0; j < (count + 1) / 2; ++j) {
    first = lesser(first, (bit_cast<uint32_t>(x[j]) << 1) - 1);
    second = lesser(second, (bit_cast<uint32_t>(x[count / 2 + j]) << 1) - 1);
  }
  return lesser(first, second) < limit;
}

// Scales by 2^64 in the exponent's bits, since a multiplication would be slow itself. It gives
// false if one is too large for that.
bool lift(float* __restrict lifted, const float* x, int count) {
  constexpr uint32_t kSign = 1u << 31, kUnit = 1 << 23;
  uint32_t most = 0;
  for (int j = 0; j < count; ++j) {
    const uint32_t bits = bit_cast<uint32_t>(x[j]);
    most = greater(most, bits & ~kSign);
    // A subnormal gains a leading 1, which is then taken away.
    const bool is_subnormal = (bits & ~kSign) < kUnit;
    const uint32_t raised = bits + (64 + is_subnormal) * kUnit;
    const uint32_t leading = is_subnormal ? raised & ~(kUnit - 1) : 0;
    lifted[j] = bit_cast<float>(raised) - bit_cast<float>(leading);
  }
  return most < bit_cast<uint32_t>(0x1p63f);
}

// On Intel's processors a subnormal factor or sum takes a hundred times as long, and radial bases
// and saturated gates are full of them. So rows that have any are scaled up, and their sums down.
void small(float* out, const float* a, const float* b, int m, int k, int n, float* lifted) {
  if (lifted && has_tiny(a, m * k) && lift(lifted, a, m * k)) {
    small_from(0, out, lifted, b, m, k, n, 0x1p-64f);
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

void multiply_any_unpacked(const Block& right, const PackedProduct& product, char* panel) {
  ORTWELD_BY_TYPE(multiply_unpacked)(right, product, panel);
}

}  // namespace

extern const MatMulLoops kMatMul{
    {"float32", kTileRows, kTileColumns, kLanes, kDepth, 20, sizeof(float),
     kLeftStride * sizeof(float), 0, 0, ORTWELD_BY_TYPE(pack_left), ORTWELD_BY_TYPE(pack_right),
     multiply, multiply_any_unpacked, nothing, nothing},
    ORTWELD_BY_TYPE(dots),
    ORTWELD_BY_TYPE(stream),
    small};

}  // namespace ortweld::cpu::ORTWELD_ISA
