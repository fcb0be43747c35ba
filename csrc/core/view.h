// A tensor that has been reshaped, expanded, transposed or sliced without moving its elements.
#pragma once

#include "core/tensor.h"

namespace ortweld {

struct Axis {
  int64_t size, stride;

  bool operator==(const Axis&) const = default;
};

using Axes = SmallVector<Axis, 4>;  // innermost first

// A tensor's elements, counted as a batch of matrices.
struct Space {
  int64_t batches, rows, columns;
};

// Where such a batch lies. Strides count elements.
struct Placement {
  char* data = nullptr;
  Axes batch = {};
  int64_t row_stride = 0, column_stride = 0;

  int64_t offset_of(int64_t index) const {
    int64_t offset = 0;
    for (const Axis& axis : batch) {
      offset += index % axis.size * axis.stride;
      index /= axis.size;
    }
    return offset;
  }
};

// The axes walk the elements in row-major order. They need not be the shape's dimensions, so a
// reshape changes nothing else. No view is empty.
class View {
 public:
  explicit View(const Tensor& tensor);

  View reshaped(Shape shape) const;

  // These give nothing if a boundary between dimensions cuts an axis unevenly.
  std::optional<View> expanded(const Shape& shape) const;
  std::optional<View> transposed(std::span<const int> order) const;
  std::optional<View> sliced(int64_t first, int64_t length) const;  // along the last dimension
  std::optional<Placement> placed(const Space& space) const;

  Layout layout() const;
  const Axes& axes() const { return axes_; }
  bool is_dense() const { return axes_.empty() || (axes_.size() == 1 && axes_[0].stride == 1); }

  char* data;
  DType type;
  Shape shape;

 private:
  std::optional<std::vector<Axes>> split(std::span<const int64_t> sizes) const;
  View joined(Shape shape, const std::vector<Axes>& dimensions) const;

  Axes axes_;
};

}  // namespace ortweld
