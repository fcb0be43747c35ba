// The shape of each step's result. These throw where the operands' shapes do not fit.
#pragma once

#include "core/chain.h"
#include "core/term.h"

namespace ortweld {

Shape result_shape(const Product&, std::span<const Tensor> operands);
Shape result_shape(const Program&, std::span<const Tensor> operands);
// It reads the shape operands of reshape and expand, which must be on the host.
Shape result_shape(const TensorStep&, std::span<const Tensor> operands);

// Where a slice's bound lies in a dimension.
inline int64_t clamped_bound(int64_t bound, int64_t size) {
  return bound < 0 ? greater<int64_t>(bound + size, 0) : lesser(bound, size);
}

std::vector<WindowAxis> window_of(const TensorStep& conv, const Shape& image, const Shape& kernel);

}  // namespace ortweld
