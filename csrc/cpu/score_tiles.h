// The products and squared distances among which a selection chooses, a tile at a time.
#pragma once

#include "cpu/choosing.h"
#include "cpu/matmul.h"
#include "cpu/selection.h"
#include "cpu/tile_memory.h"

namespace ortweld::cpu {

// Points of so few coordinates would fill little of each vector.
constexpr int64_t kFewCoordinates = 8;

// The same part of some neighbouring matrices of an operand.
struct Stack {
  const Matrices& all;
  DType type;
  Range batches, rows, columns;

  Block operator[](int64_t k) const {
    const int64_t offset = all.offset_of(batches.begin + k);
    const char* data = static_cast<const char*>(all.data) + offset * size_of(type);
    return Block{data, type, 0, 0, all.row_stride, all.column_stride}.part(rows, columns);
  }

  // Whether each matrix starts so many elements after the one before.
  bool advances_by(int64_t elements) const {
    return batches.size() == 1 || (all.axes == 1 && all.strides[0] == elements);
  }
};

// The matrices, one below another. They are copied if their rows do not lie evenly apart.
inline Block as_one_block(const Stack& stack, TileMemory& memory) {
  const Block first = stack[0];
  const int64_t count = stack.batches.size();
  Block whole = first;
  whole.rows *= count;
  if (first.rows == 1 && count > 1) whole.row_stride = stack.all.strides[0];
  if (stack.advances_by(first.rows * whole.row_stride)) return whole;
  const int64_t row_bytes = first.columns * size_of(first.type);
  char* copy = memory.reserve(whole.rows * row_bytes);
  if (stack.all.axes == 1 && first.rows < count) {
    // Fewer calls take a row of each matrix at a time.
    for (int64_t row = 0; row < first.rows; ++row) {
      Block lines = first.part({row, row + count}, {0, first.columns});
      lines.row_stride = stack.all.strides[0];
      simd().blocks.copy(lines, copy + row * row_bytes, first.rows * first.columns);
    }
  } else {
    for (int64_t k = 0; k < count; ++k)
      simd().blocks.copy(stack[k], copy + k * first.rows * row_bytes, first.columns);
  }
  return {copy, first.type, whole.rows, first.columns, first.columns, 1};
}

// The tiles of a product, whose right factor is packed once for all the rows of a task.
class PackedTiles {
 public:
  void set_columns(const Block& given) {
    const Block right =
        given.row_stride == 1 && given.rows <= kFewCoordinates ? apart(given) : given;
    columns_ = right.columns;
    right_bytes_ = round_up(kernel_.max_depth, kernel_.depth_unit) *
                   round_up(right.columns, kernel_.column_unit) * kernel_.element_bytes;
    char* packed = right_.reserve(ceil_div(right.rows, kernel_.max_depth) * right_bytes_);
    for (int64_t first = 0; first < right.rows; first += kernel_.max_depth, packed += right_bytes_)
      kernel_.pack_right(right.part(depths_from(first, right.rows), {0, columns_}), packed);
  }

  Block multiply(const Block& left) {
    const int64_t rows = round_up(left.rows, kernel_.row_unit);
    const int64_t stride = round_up(columns_, kernel_.column_unit);
    char* out = out_.reserve(rows * stride * sizeof(float));
    char* packed = left_.reserve(rows * kernel_.left_row_bytes);
    const char* right = right_.reserve(0);
    for (int64_t first = 0; first < left.columns; first += kernel_.max_depth) {
      const Range depths = depths_from(first, left.columns);
      kernel_.pack_left(left.part({0, left.rows}, depths), packed);
      kernel_.multiply({packed, right, int(left.rows), int(depths.size()), int(columns_),
                        reinterpret_cast<float*>(out), stride, first > 0});
      right += right_bytes_;
    }
    return {out, DType::f32, left.rows, columns_, stride, 1};
  }

 private:
  // With a row for each coordinate.
  Block apart(const Block& points) {
    constexpr int64_t kStride = kMaxPiece + 16;
    char* copy = points_.reserve(points.rows * kStride * sizeof(float));
    simd().blocks.copy(points, copy, kStride);
    return {copy, DType::f32, points.rows, points.columns, kStride, 1};
  }

  Range depths_from(int64_t first, int64_t depth) const {
    return {first, lesser(first + kernel_.max_depth, depth)};
  }

  const Microkernel& kernel_ = simd().matmul.in_float32;
  TileMemory points_, left_, right_, out_;
  int64_t columns_ = 0, right_bytes_ = 0;
};

// Few rows would not repay any copy of the right factor, and read it where it lies.
inline Block multiply_in_place(const Stack& left, const Stack& right, TileMemory& memory) {
  const FewRowsLoop loop = right.all.row_stride == 1 ? simd().matmul.dots : simd().matmul.stream;
  const int64_t rows = left.rows.size();
  const int64_t lines = left.batches.size() * rows;
  const int64_t stride = round_up(right.columns.size(), simd().matmul.in_float32.column_unit);
  char* out = memory.reserve(lines * stride * sizeof(float));
  for (int64_t k = 0; k < left.batches.size(); ++k) {
    loop(right[k], reinterpret_cast<const float*>(left[k].data), left.all.row_stride, rows,
         reinterpret_cast<float*>(out) + k * rows * stride, stride);
  }
  return {out, DType::f32, lines, right.columns.size(), stride, 1};
}

// The tiles of squared distances, and of products too small to repay packing. The right factor
// gets a row for each coordinate.
class PointTiles {
 public:
  // The matrices' columns come side by side.
  void set_columns(const Stack& right) {
    const int64_t count = right.batches.size();
    columns_ = right.columns.size();
    // An odd number of units keeps the rows from competing for the same sets of the cache. The last
    // matrix is read in whole units too.
    const int64_t reach = (count - 1) * columns_ + round_up(columns_, kPointsUnit);
    stride_ = (ceil_div(reach, kPointsUnit) | 1) * kPointsUnit;
    char* copy = right_.reserve(right.rows.size() * stride_ * sizeof(float));
    const int64_t together = right.advances_by(columns_ * right.all.column_stride) ? count : 1;
    for (int64_t k = 0; k < count; k += together) {
      Block points = right[k];
      points.columns *= together;
      simd().blocks.copy(points, copy + k * columns_ * sizeof(float), stride_);
    }
  }

  Block multiply(const Stack& left, bool subtracts) {
    const ChoosingLoops& loops = simd().choosing;
    const auto loop = subtracts ? loops.squared_distances : loops.inner_products;
    const int64_t lines = left.batches.size() * left.rows.size();
    const int64_t stride = round_up(columns_, kPointsUnit);
    char* out = out_.reserve(lines * stride * sizeof(float));
    PairSums job{.right = reinterpret_cast<const float*>(right_.reserve(0)),
                 .columns = columns_,
                 .right_stride = stride_,
                 .out = reinterpret_cast<float*>(out),
                 .out_stride = stride};
    for (int64_t k = 0; k < left.batches.size(); ++k) {
      job.left = left[k];
      loop(job);
      job.right += columns_;
      job.out += left.rows.size() * stride;
    }
    return {out, DType::f32, lines, columns_, stride, 1};
  }

 private:
  TileMemory right_, out_;
  int64_t columns_ = 0, stride_ = 0;
};

}  // namespace ortweld::cpu
