#include "ops/scatter_kernel.h"

namespace ortweld {

IndexArray index_array(const Tensor& indices) {
  require(indices.type == DType::i32 || indices.type == DType::i64,
          "indices must be int32 or int64, not ", indices.type);
  return {indices.data, indices.type == DType::i64};
}

Destinations row_destinations(const Tensor& index, int64_t count, int64_t rows) {
  return row_destinations(RowIndex{index_array(index), index.shape.count()}, count, rows);
}

Shape expanded(Call& call, size_t position, const Shape& shape) {
  const std::optional<Tensor> operand = call.optional_input(position);
  if (!operand) return shape;
  require(operand->type == DType::i64 && operand->shape.rank() <= 1, "input ", position,
          " must be a shape: a vector of int64");
  const auto* sizes = static_cast<const int64_t*>(operand->data);
  const Shape target(sizes, sizes + operand->shape.count());
  const std::optional<Shape> result = broadcast(shape, target);
  require(result.has_value(), "cannot expand ", shape, " to ", target);
  result->count();  // rejects negative and absurd sizes
  return *result;
}

IndexPolicy index_policy(const Node& node) {
  return {.check = node.integer("check").value_or(1) != 0,
          .deterministic = node.integer("deterministic").value_or(0) != 0,
          .skips_padding = node.integer("padded").value_or(0) != 0};
}

ScatterKernel::ScatterKernel(const Node& node, Device& device, size_t output_count)
    : device_(device), policy_(index_policy(node)) {
  require(node.output_count() == output_count, "expected ", output_count, " outputs, not ",
          node.output_count());
  if (const auto name = node.text("type")) imitated_type_ = parse_type(*name);
}

ScatterJob ScatterKernel::new_job(const Tensor& data, Reduction reduction) const {
  ScatterJob job;
  job.type = imitated_type_.value_or(data.type);
  require(stores(data.type, job.type), "a tensor of ", data.type, " cannot hold ", job.type);
  require(reduction == Reduction::none ? size_of(job.type) > 0 : is_reducible(job.type),
          "cannot scatter ", job.type, " with the reduction ", kReductionNames[int(reduction)]);
  job.reduction = reduction;
  job.policy = policy_;
  return job;
}

void ScatterKernel::bind_output(Call& call, const Tensor& data, const Shape& shape,
                                ScatterJob& job) const {
  job.output = call.output(0, data.type, shape).data;
  job.data = data.data;
  job.data_is_scalar = data.shape.count() == 1;
  if (!job.data_is_scalar && data.shape.count() != shape.count()) {
    const Shape* operand = &data.shape;
    device_.copy(call, data.type, data.data, broadcast_layout(shape, {&operand, 1}), job.output);
    job.data = job.output;
  }
}

}  // namespace ortweld
