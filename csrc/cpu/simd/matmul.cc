// Matrix products that read 16-bit weights where they lie and widen them on the way.
#include "cpu/simd/few_rows.h"
#include "cpu/simd/rounded_products.h"
#include "cpu/simd/small_matrices.h"
#include "cpu/simd/strips.h"
#include "cpu/simd/winograd.h"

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

// The same of each row.
template <class T>
ORTWELD_INLINE void pack_strip(const Block& block, int64_t column, float* out, int64_t out_stride) {
  const int64_t count = block.columns - column, stride = block.row_stride;
  // A vector may reach into the next rows, but not past the last.
  int64_t plain = block.column_stride == 1 ? block.rows : 0;
  while (plain > 0 && (block.rows - plain) * stride + count < kLanes) --plain;
  const auto is_inside = load(kLaneNumbers) < float(count);
  const T* from = reinterpret_cast<const T*>(block.data) + column;
  int64_t row = 0;
  for (; row < plain; ++row)
    store(out + row * out_stride, is_inside ? load(from + row * stride) : Vector{});
  for (; row < block.rows; ++row) store(out + row * out_stride, load_padded<T>(block, row, column));
}

template <class T>
void pack_left(const Block& given, char* packed) {
  const Block block = given;
  float* out = reinterpret_cast<float*>(packed);
  // Rows are multiplied in twos.
  if (block.rows % 2) memset(out + block.rows * kLeftStride, 0, block.columns * sizeof(float));
  const bool are_long = block.column_stride == 1 && block.columns > 4 * kLanes;
  const int64_t whole = are_long ? block.columns / kLanes * kLanes : 0;
  for (int64_t row = 0; row < block.rows && are_long; ++row) {
    const T* from = reinterpret_cast<const T*>(block.data) + row * block.row_stride;
#pragma GCC unroll 4
    for (int64_t d = 0; d < whole; d += kLanes) store(out + row * kLeftStride + d, load(from + d));
  }
  for (int64_t d = whole; d < block.columns; d += kLanes)
    pack_strip<T>(block, d, out + d, kLeftStride);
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
    for (int j = 0; j < kTileColumns && first + j < block.columns; j += kLanes) {
      if (block.row_stride != 1) {
        pack_strip<T>(block, first + j, panel + j, kTileColumns);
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

// Where a tile goes in float32. A wide one comes a row at a time, and a narrow one two.
struct Sums {
  float* data;
  int64_t stride;
  bool accumulates;

  ORTWELD_INLINE void add(float* to, Vector sum) const {
    store(to, accumulates ? sum + load(to) : sum);
  }
  ORTWELD_INLINE void store_row(int row, Vector left, Vector right) const {
    add(data + row * stride, left);
    add(data + row * stride + kLanes, right);
  }
  ORTWELD_INLINE void store_rows(int row, Vector upper, Vector lower) const {
    add(data + row * stride, upper);
    add(data + (row + 1) * stride, lower);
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
    int columns = lesser(product_.columns - column, kTileColumns);
    const int rest = columns % kLanes;
    if (rest > 0 && rest <= kMemoryBoundRows && product_.depth >= kLeastDottedDepth) {
      columns -= rest;
      dot_columns(column + columns, {panel.data + columns});
    }
    if (columns > kLanes) {
      tiles_of<2>({row, product_.rows}, panel, sums_at(row, column));
    } else if (columns > 0) {
      tiles_of<1>({row, product_.rows}, panel, sums_at(row, column));
    }
  }

  template <int kVectors, int kRows = kTileRows, class Panel>
  [[gnu::noinline]] void tiles_of(Range rows, const Panel& panel, Sums out) {
    const float* left = reinterpret_cast<const float*>(product_.left);
    for (; rows.size() >= kRows - 1; rows.begin += kRows, out.data += kRows * out.stride)
      tile<kVectors, kRows>(left + rows.begin * kLeftStride, panel, out);
    if constexpr (kRows > 2) {
      if (rows.size() > 0) tiles_of<kVectors, kRows - 2>(rows, panel, out);
    }
  }

  Sums sums_at(int row, int column) const {
    return {product_.out + row * product_.out_stride + column, product_.out_stride,
            product_.accumulates};
  }

 private:
  static constexpr int kLeastDottedDepth = 8 * kLanes;

  template <int kVectors, int kRows, class Panel>
  ORTWELD_INLINE void tile(const float* a, Panel panel, Sums out) {
    Vector sums[2][kRows] = {};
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
    // A broadcast for each multiply-add would halve the speed. So a narrow tile takes two depths in
    // neighbouring lanes, with its even columns in one vector and its odd ones in another.
    const auto paired_step = [&]() __attribute__((always_inline)) {
      const Vector first = panel[0];
      panel.advance();
      const Vector even = shuffle<Pieces<1, 0>>(first, panel[0]);
      const Vector odd = shuffle<Pieces<1, 1>>(first, panel[0]);
      panel.advance();
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const Vector pair = splat_pair(a + r * kLeftStride);
        sums[0][r] += pair * even;
        sums[1][r] += pair * odd;
      }
      a += 2;
    };
    for (int64_t left = product_.depth / 2; left > 0;) {
      prefetcher_.fetch(lines_);
      int64_t pairs = prefetcher_.runs > 0 ? lesser<int64_t>(kDepthPerFetch / 2, left) : left;
      for (left -= pairs; pairs > 0; --pairs) {
        if constexpr (kVectors == 1) {
          paired_step();
        } else {
          step();
          step();
        }
      }
    }
    if constexpr (kVectors == 1) {
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const Vector even = sums[0][r], odd = sums[1][r];
        sums[0][r] = shuffle<Pieces<1, 0>>(even, odd) + shuffle<Pieces<1, 1>>(even, odd);
      }
    }
    if (product_.depth % 2) step();
#pragma GCC unroll 12
    for (int r = 0; r < kRows; r += 2) {
      if constexpr (kVectors == 1) {
        out.store_rows(r, sums[0][r], sums[0][r + 1]);
      } else {
        out.store_row(r, sums[0][r], sums[1][r]);
        out.store_row(r + 1, sums[0][r + 1], sums[1][r + 1]);
      }
    }
  }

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
      multiplication.tiles_of<2>({0, lesser(product.rows, kTileRows)},
                                 UnpackedPanel<T>{data, some.row_stride, packed},
                                 multiplication.sums_at(0, column));
    } else {
      pack_right<T>(some, panel);
    }
    multiplication.rows_from(is_plain ? kTileRows : 0, column, {packed});
  }
}

void multiply_strips(const Block& strips, const PackedProduct& product, char* panel) {
  Multiplication multiplication(product);
  float* packed = reinterpret_cast<float*>(panel);
  for (int column = 0; column < product.columns; column += kTileColumns) {
    const StripPanel first{{pairs_at(strips, column), pairs_at(strips, column + kLanes)}, packed};
    multiplication.tiles_of<2>({0, lesser(product.rows, kTileRows)}, first,
                               multiplication.sums_at(0, column));
    multiplication.rows_from(kTileRows, column, {packed});
  }
}

void nothing() {}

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
    {"float32", kTileRows, kTileColumns, kLanes, kDepth, kDepth, 256, 20, sizeof(float),
     kLeftStride * sizeof(float), 0, ORTWELD_BY_TYPE(pack_left), ORTWELD_BY_TYPE(pack_right),
     multiply, multiply_any_unpacked, multiply_strips, nothing, nothing},
    ORTWELD_BY_TYPE(dots),
    ORTWELD_BY_TYPE(stream),
    stream_strips,
    small,
    spread_filters,
    spread_image,
    collect_sums,
    multiply_rounded};

}  // namespace ortweld::cpu::ORTWELD_ISA
