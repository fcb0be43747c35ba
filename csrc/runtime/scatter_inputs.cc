#include "runtime/scatter_inputs.h"

#include <algorithm>

namespace ortweld {

RowTarget scatter_target(Context& context, Device& device, const Scatter& scatter,
                         std::span<const Tensor> inputs, int64_t width, void* result) {
  const Tensor& start = inputs[scatter.start];
  const Shape& shape = inputs[scatter.shape].shape;
  RowTarget target{result, shape.count() / width, start.data};
  target.start_is_scalar = start.shape.count() == 1;
  if (!target.start_is_scalar && start.shape.count() != shape.count()) {
    const Shape* operand = &start.shape;
    device.copy(context, scatter.type, start.data, broadcast_layout(shape, {&operand, 1}), result);
    target.start = result;
  }
  if (scatter.reset_value) target.reset_value = inputs[*scatter.reset_value].data;
  return target;
}

Plan given_plan(const Scatter& scatter, std::span<const Tensor> inputs, int64_t positions,
                int64_t rows) {
  if (!scatter.plan) return {};
  const Tensor& offsets = inputs[(*scatter.plan)[0]];
  const Tensor& order = inputs[(*scatter.plan)[1]];
  // The Group found that it would not pay.
  if (offsets.shape.count() == 0) return {};
  // A one-element index was planned for one position, and not checked.
  if (order.shape.count() != positions || positions == 1 || positions > kMaxPlanSize) return {};
  // A constant index is planned as far as its highest row.
  const int64_t planned_rows = offsets.shape.count() - 1;
  if (planned_rows > rows) fail_on_index(planned_rows - 1, rows);
  return {static_cast<const int32_t*>(offsets.data), static_cast<const int32_t*>(order.data),
          planned_rows, int32_t(positions)};
}

void require_index_fits(const Shape& space, const Shape& data, int axis) {
  bool fits = space.rank() == data.rank() && axis < data.rank();
  for (int d = 0; fits && d < space.rank(); ++d) fits = d == axis || space[d] <= data[d];
  require(fits, "indices of shape ", space, " do not fit data of shape ", data);
}

Destinations destinations_along(const Shape& rows, IndexArray index, Layout layout, int axis) {
  layout.sizes.resize(rows.rank());
  layout.strides.push_back(broadcast_strides(rows, rows.rank()));
  layout.strides[1][axis] = 0;
  layout = layout.collapsed();
  require(layout.sizes.rank() <= kMaxScatterRank, "more than ", kMaxScatterRank, " dimensions");

  Destinations result{.index = index, .count = layout.sizes.count(), .rank = layout.sizes.rank()};
  std::ranges::copy(layout.sizes, result.sizes);
  std::ranges::copy(layout.strides[0], result.index_strides);
  std::ranges::copy(layout.strides[1], result.row_strides);
  result.limits[0] = rows[axis];
  result.steps[0] = rows.count(axis + 1);
  return result;
}

}  // namespace ortweld
