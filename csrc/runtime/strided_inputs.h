// Tensors that a kernel reads through strides, and so need not be transposed or broadcast first.
#pragma once

#include "core/device.h"

namespace ortweld {

// With its axes in this order, if one is given. It must have elements.
View view_in_order(const Tensor& tensor, std::span<const int> order);

// The view itself where strides can describe it, and otherwise a copy.
Matrices as_matrices(Context& context, Device& device, const View& view, const Space& space);

// The images that a row kernel samples.
Images locate_images(Context& context, Device& device, const ImageSource& source,
                     std::span<const Tensor> inputs, int64_t positions);

}  // namespace ortweld
