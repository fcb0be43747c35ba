#include "runtime/strided_inputs.h"

namespace ortweld {
namespace {

View dense_copy(Context& context, Device& device, const View& view) {
  Tensor copy{nullptr, view.type, view.shape};
  copy.data = context.scratch(copy.bytes());
  device.copy(context, view.type, view.data, view.layout().collapsed(), copy.data);
  return View(copy);
}

}  // namespace

View view_in_order(const Tensor& tensor, std::span<const int> order) {
  return order.empty() ? View(tensor) : View(tensor).transposed(order).value();
}

Matrices as_matrices(Context& context, Device& device, const View& view, const Space& space) {
  const std::optional<Placement> place = view.placed(space);
  if (!place || place->batch.size() > Matrices::kMaxAxes)
    return as_matrices(context, device, dense_copy(context, device, view), space);
  Matrices matrices{place->data, place->row_stride, place->column_stride};
  for (const Axis& axis : place->batch) {
    matrices.sizes[matrices.axes] = axis.size;
    matrices.strides[matrices.axes++] = axis.stride;
  }
  return matrices;
}

Images locate_images(Context& context, Device& device, const ImageSource& source,
                     std::span<const Tensor> inputs, int64_t positions) {
  // With fewer points than one to so many pixels, most of a copy would never be read.
  constexpr int kPixelsPerPoint = 16;
  const Shape& shape = inputs[source.shape].shape;
  if (shape.count() == 0 || positions == 0) return {{device.zeros()}};
  const Space space{shape[0], shape[1], shape.count(2)};
  require(space.columns <= Images::kMaxPixels, "an image has more than ", Images::kMaxPixels,
          " pixels");
  const View view = view_in_order(inputs[source.input], source.order)
                        .reshaped({space.batches, space.rows, space.columns});
  Images images{as_matrices(context, device, view, space), positions / space.batches,
                int32_t(shape[2]), int32_t(shape[3])};

  // A pixel's channels are read together, so they are better side by side.
  const bool are_apart = space.rows > 1 && images.planes.row_stride != 1;
  if (!are_apart || images.repeats * source.points * kPixelsPerPoint < space.columns) return images;
  constexpr int kSwap[] = {0, 2, 1};
  if (const std::optional<View> by_pixel = view.transposed(kSwap)) {
    const View copy = dense_copy(context, device, *by_pixel).transposed(kSwap).value();
    images.planes = as_matrices(context, device, copy, space);
  }
  return images;
}

}  // namespace ortweld
