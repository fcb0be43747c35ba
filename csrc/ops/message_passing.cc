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
  Group(const Node& node, Device& device) : ScatterKernel(node, device, 2) {}

  void run(Call& call) const override {
    const Tensor index = call.input(1);
    const int64_t rows = row_count(call), count = index.shape.count();
    const Destinations destinations = row_destinations(index, count, rows);
    const Tensor offsets = call.output(0, DType::i32, {rows + 1});
    const Tensor order = call.output(1, DType::i32, {count});
    device_.group(call, destinations, rows, policy_, static_cast<int32_t*>(offsets.data),
                  static_cast<int32_t*>(order.data));
  }
};

class Aggregate : public ScatterKernel {
 public:
  Aggregate(const Node& node, Device& device)
      : ScatterKernel(node, device),
        reduction_(choice<Reduction>(node, "reduction", kReductionNames)),
        reset_(choice<Reduction>(node, "reset", kReductionNames)),
        combine_(choice<Combine>(node, "combine", kCombineNames)),
        activation_(choice<Activation>(node, "activation", kActivationNames)),
        slope_(node.real("slope").value_or(0.01f)),
        divide_by_count_(node.integer("divide_by_count").value_or(0) != 0) {
    require(reduction_ != Reduction::none && reduction_ != Reduction::mean,
            "the reduction must be add, mul, max or min");
    require(reset_ == Reduction::none || reset_ == Reduction::max || reset_ == Reduction::min,
            "the reset must be none, max or min");
  }

  void run(Call& call) const override {
    const Tensor data = call.input(kData), index = call.input(kIndex);
    const Shape shape = expanded(call, kDataShape, data.shape);
    require(shape.rank() > 0, "data must have rows");
    ScatterJob job = new_job(data, reduction_);
    job.rows = shape[0];
    job.width = shape.count(1);
    job.divide_by_count = divide_by_count_;
    job.reset = reset_;
    if (const auto value = call.optional_input(kResetValue)) {
      job.reset_value = scalar(*value, data, "the reset value");
    }

    const int64_t indices = index.shape.count();
    int64_t count = call.input(kSource).shape.empty() ? indices : 1;
    bind_source(call, data.type, shape, job.messages, count);
    if (combine_ != Combine::none) bind_operand(call, data.type, shape, job.messages, count);
    require(indices == count || indices == 1, "there are ", indices, " indices, but ", count,
            " messages");
    job.messages.activation = activation_;
    job.messages.slope = slope_;
    require(is_floating(job.type) || !(job.messages.transformed() || divide_by_count_),
            "integer messages can only be gathered and reduced");
    job.destinations = row_destinations(index, count, job.rows);
    job.plan = optional_plan(call, kOffsets, count, job.rows);
    bind_output(call, data, shape, job);
    device_.scatter(call, job);
  }

 private:
  enum Input { kDataShape, kData, kIndex, kSource, kSourceIndex, kOperand, kResetValue, kOffsets };

  // Broadcasts the number of messages with an operand's, and gives the operand's step per message.
  static int64_t join(int64_t& count, int64_t length) {
    const std::optional<Shape> both = broadcast({count}, {length});
    require(both.has_value(), "there are ", count, " messages, but an operand has ", length);
    count = (*both)[0];
    return length != 1;
  }

  void bind_source(Call& call, DType type, const Shape& shape, Messages& messages,
                   int64_t& count) const {
    Tensor source = call.input(kSource);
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
    if (const auto index = call.optional_input(kSourceIndex)) {
      messages.index = index_array(*index);
      messages.index_stride = join(count, index->shape.count());
    } else {
      messages.source_stride *= join(count, source.shape[0]);
    }
  }

  void bind_operand(Call& call, DType type, const Shape& shape, Messages& messages,
                    int64_t& count) const {
    Tensor operand = call.input(kOperand);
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
    messages.operand_stride = sizes.count(1) * join(count, sizes[0]);
  }

  Reduction reduction_, reset_;
  Combine combine_;
  Activation activation_;
  float slope_;
  bool divide_by_count_;
};

class SegmentSoftmax : public ScatterKernel {
 public:
  using ScatterKernel::ScatterKernel;

  void run(Call& call) const override {
    const Tensor index = call.input(kIndex), scores = call.input(kScores);
    ScatterJob job = new_job(scores, Reduction::max);
    require(is_floating(job.type), "scores must be floating-point, not ", job.type);
    require(scores.shape.rank() > 0 && scores.shape[0] == index.shape.count(), "there are ",
            index.shape.count(), " indices, but scores have the shape ", scores.shape);
    const int64_t count = scores.shape[0];
    job.rows = row_count(call);
    job.width = job.messages.source_stride = scores.shape.count(1);
    job.destinations = row_destinations(index, count, job.rows);
    job.plan = optional_plan(call, kOffsets, count, job.rows);
    job.output = call.scratch(Shape{job.rows, job.width}.count() * size_of(job.type));
    job.data = scalar(call.input(kFloor), scores, "the floor");
    job.data_is_scalar = true;
    const void* epsilon = scalar(call.input(kEpsilon), scores, "epsilon");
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
  enum Input { kRows, kIndex, kScores, kFloor, kEpsilon, kOffsets };
};

}  // namespace

const OpDefinition kGroup{"Group", "st", create_kernel<Group>};
const OpDefinition kAggregate{"Aggregate", "stttooooo", create_kernel<Aggregate>};
const OpDefinition kSegmentSoftmax{"SegmentSoftmax", "sttttoo", create_kernel<SegmentSoftmax>};

}  // namespace ortweld
