// Plain views of tensors, and shape arithmetic.
#pragma once

#include <optional>
#include <ostream>
#include <span>
#include <vector>

#include "core/dtype.h"
#include "core/small_vector.h"

namespace ortweld {

inline constexpr size_t kUsualRank = 5;

struct Shape : SmallVector<int64_t, kUsualRank> {
  using SmallVector::SmallVector;

  // The product of the dimensions from `first` on.
  int64_t count(size_t first = 0) const;
  int rank() const { return int(size()); }
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

// Dense and row-major. The memory is on the kernel's device.
struct Tensor {
  void* data = nullptr;
  DType type = DType::f32;
  Shape shape;

  int64_t bytes() const { return shape.count() * size_of(type); }
};

using Strides = SmallVector<int64_t, kUsualRank>;

// NumPy's broadcasting; nothing if the shapes do not fit.
std::optional<Shape> broadcast(const Shape& a, const Shape& b);

// The strides that read a dense tensor in a space of `rank` dimensions: 0 where it has size 1.
Strides broadcast_strides(const Shape& shape, int rank);

// A space of positions, and how far each operand moves per step in each dimension.
struct Layout {
  Shape sizes;
  std::vector<Strides> strides;

  // Drops dimensions of size 1 and merges neighbours that every operand walks as one.
  // At least one dimension remains.
  Layout collapsed() const;
};

// How `operands` are read when broadcast to `space`, collapsed.
Layout broadcast_layout(const Shape& space, std::span<const Shape* const> operands);

}  // namespace ortweld
