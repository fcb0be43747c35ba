// Reads a scatter's index, start and plan from a row kernel's inputs.
#pragma once

#include "core/device.h"

namespace ortweld {

inline RowIndex row_index(const Tensor& index) {
  return {{index.data, index.type == DType::i64}, index.shape.count()};
}

// A start that is neither whole nor one element is broadcast into the result here.
RowTarget scatter_target(Context& context, Device& device, const Scatter& scatter,
                         std::span<const Tensor> inputs, int64_t width, void* result);

// The plan that the scatter comes with, if it has one for this many positions.
Plan given_plan(const Scatter& scatter, std::span<const Tensor> inputs, int64_t positions,
                int64_t rows);

// These two are for an index as ScatterElements and GatherElements have it, of the shape `space`.
void require_index_fits(const Shape& space, const Shape& data, int axis);

// The layout reads the index over that space, whose first axes are those of `rows`.
Destinations destinations_along(const Shape& rows, IndexArray index, Layout layout, int axis);

}  // namespace ortweld
