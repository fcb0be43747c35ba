#include "runtime/selection_runner.h"

#include "runtime/strided_inputs.h"

namespace ortweld {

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
  for (int k = 0; k + 1 < std::ssize(inputs); ++k) {
    Shape shape = space;
    std::span<const int> order;
    if (k == selection.product) {
      shape.back() = selection.depth;
      order = code_.left_order;
    } else if (k == std::ssize(selection.operands)) {
      shape.end()[-2] = selection.depth;
      order = code_.right_order;
    }
    const Space matrices{shape.count() / shape.count(shape.size() - 2), shape.end()[-2],
                         shape.back()};
    const View view = view_in_order(inputs[k], order).expanded(shape).value();
    operands.push_back(as_matrices(context, device_, view, matrices));
  }
  return operands;
}

}  // namespace ortweld
