#include "runtime/selection_runner.h"

#include "runtime/strided_inputs.h"

namespace ortweld {
namespace {

// Where a tensor's matrices lie, with its axes in this order and broadcast to the space. Nothing if
// the batch has too many axes. Views give the same, but take longer than a small selection does.
std::optional<Matrices> matrices_in_place(const Tensor& tensor, std::span<const int> order,
                                          const Shape& space) {
  const auto stride_from_end = [&](int back) -> int64_t {
    const int place = tensor.shape.rank() - back;
    if (place < 0) return 0;
    const int axis = order.empty() ? place : order[place];
    return tensor.shape[axis] == 1 ? 0 : tensor.shape.count(axis + 1);
  };
  Matrices matrices{tensor.data, stride_from_end(2), stride_from_end(1)};
  if (space.back() == 1) matrices.column_stride = 1;
  auto& [data, row_stride, column_stride, axes, sizes, strides] = matrices;
  for (int back = 3; back <= space.rank(); ++back) {
    const int64_t size = space.end()[-back];
    const int64_t stride = stride_from_end(back);
    if (size == 1) continue;
    if (axes > 0 && stride == strides[axes - 1] * sizes[axes - 1]) {
      sizes[axes - 1] *= size;
      continue;
    }
    if (axes == Matrices::kMaxAxes) return std::nullopt;
    sizes[axes] = size;
    strides[axes] = stride;
    ++axes;
  }
  return matrices;
}

}  // namespace

void SelectionRunner::run(Context& context, std::span<const Tensor> inputs,
                          std::span<const Tensor> lists,
                          const std::function<Tensor(const Shape&)>& allocate) const {
  const int count = code_.selection.count;
  SelectionJob job{inputs.back().shape};
  require(count <= job.columns(), "cannot select ", count, " of ", job.columns(), " elements");
  require(job.columns() <= INT32_MAX, "cannot select among more than ", INT32_MAX, " elements");
  job.allocate = [&](int64_t pairs) {
    return static_cast<int64_t*>(allocate({job.space.rank(), pairs}).data);
  };
  if (job.space.count() == 0) {
    if (count == 0) job.allocate(0);
    return;
  }
  for (const Tensor& tensor : lists) {
    if (tensor.type == DType::f32) job.values = static_cast<float*>(tensor.data);
    if (tensor.type == DType::i64) job.indices = static_cast<int64_t*>(tensor.data);
  }
  const std::vector<Matrices> operands = locate_operands(context, inputs, job.space);
  job.operands = operands;
  executable_->run(context, job);
}

std::vector<Matrices> SelectionRunner::locate_operands(Context& context,
                                                       std::span<const Tensor> inputs,
                                                       const Shape& space) const {
  const Selection& selection = code_.selection;
  std::vector<Matrices> operands;
  operands.reserve(inputs.size());
  Shape shape;
  for (int k = 0; k + 1 < std::ssize(inputs); ++k) {
    shape = space;
    std::span<const int> order;
    if (k == selection.product) {
      shape.back() = selection.depth;
      order = code_.left_order;
    } else if (k == std::ssize(selection.operands)) {
      shape.end()[-2] = selection.depth;
      order = code_.right_order;
    }
    if (const std::optional<Matrices> found = matrices_in_place(inputs[k], order, shape)) {
      operands.push_back(*found);
      continue;
    }
    const Space matrices{shape.count() / shape.count(shape.size() - 2), shape.end()[-2],
                         shape.back()};
    const View view = view_in_order(inputs[k], order).expanded(shape).value();
    operands.push_back(as_matrices(context, device_, view, matrices));
  }
  return operands;
}

}  // namespace ortweld
