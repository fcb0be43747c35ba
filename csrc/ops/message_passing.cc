// Group, Aggregate and SegmentSoftmax: the row scatters of graph networks.
#include <algorithm>

#include "ops/scatter_kernel.h"

namespace ortweld {
namespace {

constexpr std::string_view kCombineNames[] = {"none", "mul", "add"};
constexpr std::string_view kActivationNames[] = {"none", "relu", "leaky_relu"};

// The first entry of the shape input at position 0.
int64_t row_count(Call& call) {
  const Shape shape = expanded(call, 0, {});
  require(shape.rank() > 0, "input 0 must hold the number of rows");
  return shape[0];
}

class Group : public ScatterKernel {
 public:
  static constexpr Input kInputs[] = {{"rows", Input::Kind::shape}, {"index"}};

  Group(const Node& node, Device& device)
      : ScatterKernel(node, device, 2), row_bytes_(node.integer("row_bytes").value_or(0)) {}

  void run(Call& call) const override {
    const Tensor index = call.input(position_of(kInputs, "index"));
    const int64_t rows = row_count(call), count = index.shape.count();
    const Destinations destinations = row_destinations(index, count, rows);
    if (!pays(count, rows)) {
      for (size_t k : {0, 1}) call.output(k, DType::i32, {0});
      return;
    }
    const Tensor offsets = call.output(0, DType::i32, {rows + 1});
    const Tensor order = call.output(1, DType::i32, {count});
    device_.group(call, destinations, rows, policy_, static_cast<int32_t*>(offsets.data),
                  static_cast<int32_t*>(order.data));
  }

 private:
  bool pays(int64_t count, int64_t rows) const {
    if (row_bytes_ <= 0) return true;
    const int64_t width = ceil_div(lesser<int64_t>(row_bytes_, INT32_MAX), sizeof(float));
    return device_.prefers_plan(
        {DType::f32, Reduction::add, count, rows, width, false, policy_.deterministic});
  }

  int64_t row_bytes_;
};

class Aggregate : public ScatterKernel {
 public:
  static constexpr Input kInputs[] = {{"data_shape", Input::Kind::shape},
                                      {"data"},
                                      {"index"},
                                      {"source"},
                                      {"source_index", Input::Kind::optional},
                                      {"operand", Input::Kind::optional},
                                      {"reset_value", Input::Kind::optional},
                                      {"offsets", Input::Kind::optional},
                                      {"order", Input::Kind::optional}};

  Aggregate(const Node& node, Device& device)
      : ScatterKernel(node, device),
        reduction_(choice<Reduction>(node, "reduction", kReductionNames)),
        reset_(choice<Reduction>(node, "reset", kReductionNames)),
        combine_(choice<Combine>(node, "combine", kCombineNames)),
        activation_(choice<Activation>(node, "activation", kActivationNames)),
        slope_(node.real("slope").value_or(0.01f)),
        divide_by_count_(node.integer("divide_by_count").value_or(0) != 0),
        counts_indices_(node.integer("count_indices").value_or(0) != 0),
        broadcasts_index_(node.integer("broadcast_index").value_or(1) != 0) {
    require(reduction_ != Reduction::none && reduction_ != Reduction::mean,
            "the reduction must be add, mul, max or min");
    require(reset_ == Reduction::none || reset_ == Reduction::max || reset_ == Reduction::min,
            "the reset must be none, max or min");
  }

  void run(Call& call) const override {
    const Tensor data = call.input(position_of(kInputs, "data"));
    const Tensor index = call.input(position_of(kInputs, "index"));
    const Shape shape = expanded(call, position_of(kInputs, "data_shape"), data.shape);
    require(shape.rank() > 0, "data must have rows");
    ScatterJob job = new_job(data, reduction_);
    job.rows = shape[0];
    job.width = shape.count(1);
    job.reset = reset_;
    if (const auto value = call.optional_input(position_of(kInputs, "reset_value"))) {
      job.reset_value = scalar(*value, data, "the reset value");
    }

    const int64_t indices = index.shape.count();
    const Tensor source = call.input(position_of(kInputs, "source"));
    int64_t count = bind_source(call, source, data.type, shape, job.messages);
    if (source.shape.empty()) count = message_count(count, indices);
    if (combine_ != Combine::none) {
      count = message_count(count, bind_operand(call, data.type, shape, job.messages));
    }
    require(indices == count || (indices == 1 && broadcasts_index_), "there are ", indices,
            " indices, but ", count, " messages");
    // An index that is broadcast occurs once, so counting indices divides by 1.
    job.divide_by_count = divide_by_count_ && (indices == count || !counts_indices_);
    job.messages.activation = activation_;
    job.messages.slope = slope_;
    require(is_floating(job.type) || !(job.messages.transformed() || divide_by_count_),
            "integer messages can only be gathered and reduced");
    job.destinations = row_destinations(index, count, job.rows);
    job.plan = optional_plan(call, position_of(kInputs, "offsets"), count, job.rows);
    bind_output(call, data, shape, job);
    device_.scatter(call, job);
  }

 private:
  static int64_t message_count(int64_t count, int64_t length) {
    const std::optional<Shape> both = broadcast({count}, {length});
    require(both.has_value(), "there are ", count, " messages, but an operand has ", length);
    return (*both)[0];
  }

  // These two give the operand's length. One of length 1 serves every message.
  int64_t bind_source(Call& call, Tensor source, DType type, const Shape& shape,
                      Messages& messages) const {
    require(source.type == type, "data is ", type, ", but the source is ", source.type);
    const int64_t width = shape.count(1);
    if (source.shape.rank() == 0) {
      const void* value = source.data;
      source.shape = shape;
      source.shape[0] = 1;
      if (width > 1) {
        source.data = call.scratch(source.bytes());
        device_.copy(call, type, value, {{width}, {{0}}}, source.data);
      }
    }
    require(
        std::equal(shape.begin() + 1, shape.end(), source.shape.begin() + 1, source.shape.end()),
        "the source's rows ", source.shape, " are not like the data's ", shape);
    messages.source = source.data;
    messages.source_rows = source.shape[0];
    messages.source_stride = width;
    if (const auto index = call.optional_input(position_of(kInputs, "source_index"))) {
      messages.index = index_array(*index);
      if (index->shape.count() == 1) messages.index_stride = 0;
      return index->shape.count();
    }
    if (source.shape[0] == 1) messages.source_stride = 0;
    return source.shape[0];
  }

  int64_t bind_operand(Call& call, DType type, const Shape& shape, Messages& messages) const {
    Tensor operand = call.input(position_of(kInputs, "operand"));
    require(operand.type == type, "data is ", type, ", but the operand is ", operand.type);
    Shape& sizes = operand.shape;
    require(sizes.rank() <= shape.rank(), "the operand ", sizes, " has too many dimensions");
    sizes.insert(sizes.begin(), shape.size() - sizes.size(), 1);
    int shared = shape.rank();
    while (shared > 1 && sizes[shared - 1] == 1) --shared;
    require(std::equal(sizes.begin() + 1, sizes.begin() + shared, shape.begin() + 1),
            "the operand ", sizes, " is not per message, per head or full width for rows like ",
            shape);
    messages.combine = combine_;
    messages.operand = operand.data;
    messages.operand_run = shape.count(shared);
    messages.operand_stride = sizes[0] == 1 ? 0 : sizes.count(1);
    return sizes[0];
  }

  Reduction reduction_, reset_;
  Combine combine_;
  Activation activation_;
  float slope_;
  bool divide_by_count_, counts_indices_, broadcasts_index_;
};

class SegmentSoftmax : public ScatterKernel {
 public:
  static constexpr Input kInputs[] = {{"rows", Input::Kind::shape},
                                      {"index"},
                                      {"scores"},
                                      {"floor"},
                                      {"epsilon"},
                                      {"offsets", Input::Kind::optional},
                                      {"order", Input::Kind::optional}};

  SegmentSoftmax(const Node& node, Device& device)
      : ScatterKernel(node, device),
        broadcasts_index_(node.integer("broadcast_index").value_or(1) != 0) {}

  void run(Call& call) const override {
    const Tensor scores = call.input(position_of(kInputs, "scores"));
    Tensor index = call.input(position_of(kInputs, "index"));
    if (broadcasts_index_ && index.shape.count() == 1 && scores.shape.rank() > 0 &&
        scores.shape[0] != 1) {
      index = repeated(call, index, scores.shape[0]);
    }
    ScatterJob job = new_job(scores, Reduction::max);
    require(is_floating(job.type), "scores must be floating-point, not ", job.type);
    require(scores.shape.rank() > 0 && scores.shape[0] == index.shape.count(), "there are ",
            index.shape.count(), " indices, but scores have the shape ", scores.shape);
    const int64_t count = scores.shape[0];
    job.rows = row_count(call);
    job.width = job.messages.source_stride = scores.shape.count(1);
    job.destinations = row_destinations(index, count, job.rows);
    job.plan = optional_plan(call, position_of(kInputs, "offsets"), count, job.rows);
    job.output = call.scratch(Shape{job.rows, job.width}.count() * size_of(job.type));
    job.data = scalar(call.input(position_of(kInputs, "floor")), scores, "the floor");
    job.data_is_scalar = true;
    const void* epsilon = scalar(call.input(position_of(kInputs, "epsilon")), scores, "epsilon");
    void* weights = call.output(0, scores.type, scores.shape).data;

    const auto reduce_and_normalize = [&](const void* values, NormalizeJob::Step step) {
      job.messages.source = values;
      device_.scatter(call, job);
      device_.normalize(call, {step, job.type, count, job.rows, job.width, job.destinations.index,
                               values, job.output, epsilon, weights});
    };
    reduce_and_normalize(scores.data, NormalizeJob::Step::exp_of_difference);
    job.reduction = Reduction::add;
    job.data = nullptr;
    job.policy.check = false;
    reduce_and_normalize(weights, NormalizeJob::Step::divide);
  }

 private:
  Tensor repeated(Call& call, const Tensor& index, int64_t count) const {
    const void* only = index_array(index).data;
    Tensor result{nullptr, index.type, {count}};
    result.data = call.scratch(result.bytes());
    if (count > 0) device_.copy(call, index.type, only, {{count}, {{0}}}, result.data);
    return result;
  }

  bool broadcasts_index_;
};

}  // namespace

const OpDefinition kGroup{"Group", Group::kInputs, create_kernel<Group>};
const OpDefinition kAggregate{"Aggregate", Aggregate::kInputs, create_kernel<Aggregate>};
const OpDefinition kSegmentSoftmax{"SegmentSoftmax", SegmentSoftmax::kInputs,
                                   create_kernel<SegmentSoftmax>};

}  // namespace ortweld
