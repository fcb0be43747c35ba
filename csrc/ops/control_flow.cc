// DeviceIf runs one of two nested models, chosen by its first input. DeviceLoop repeats one.
#include <algorithm>

#include "core/loop.h"
#include "ops/op.h"

namespace ortweld {
namespace {

// The types are those of what the models read and give.
Branches nested_models(const Node& node, std::initializer_list<std::string> names,
                       std::span<const DType> inputs, std::span<const DType> results) {
  Branches branches{node.runtime()};
  for (const std::string& name : names) {
    std::optional<std::string> bytes = node.bytes((name + "_model").c_str());
    require(bytes.has_value(), "the attribute '", name, "_model' is missing");
    branches.sides.push_back({NestedModel::parse(std::move(*bytes), inputs, results),
                              node.text((name + "_names").c_str()).value_or("")});
  }
  for (size_t k = 0; k < inputs.size(); ++k) {
    require(size_of(inputs[k]) > 0, "an input is ", inputs[k]);
    branches.is_constant.push_back(node.is_constant(k));
  }
  branches.shapes_follow_inputs = node.integer("shapes_follow_inputs").value_or(0) != 0;
  return branches;
}

Allocate outputs_of(Call& call, std::span<const DType> types) {
  return [&call, types](size_t k, const Shape& shape) { return call.output(k, types[k], shape); };
}

class DeviceIf : public Kernel {
 public:
  DeviceIf(const Node& node, Device& device)
      : input_types_(node.input_types()), output_types_(node.output_types()) {
    require(!input_types_.empty() && input_types_[0] == DType::boolean,
            "the condition must be a bool");
    executable_ =
        device.compile(nested_models(node, {"then", "else"}, input_types_, output_types_));
  }

  void run(Call& call) const override {
    const std::vector<Tensor> inputs = call.inputs(0, input_types_);
    require(inputs[0].shape.count() == 1, "the condition must have one element, not shape ",
            inputs[0].shape);
    executable_->run_if(call, inputs, outputs_of(call, output_types_));
  }

 private:
  const std::vector<DType> input_types_, output_types_;
  std::unique_ptr<NestedExecutable> executable_;
};

LoopForm loop_form(const Node& node, std::span<const DType> inputs) {
  const auto count = [&](const char* attribute, size_t most) {
    const int64_t value = node.integer(attribute).value_or(0);
    require(value >= 0 && size_t(value) <= most, "'", attribute, "' cannot be ", value);
    return size_t(value);
  };
  LoopForm loop;
  loop.has_condition = count("has_condition", 1) != 0;
  loop.count_is_size = count("count_is_size", 1) != 0;
  loop.scan_outputs = count("scan_outputs", node.output_count());
  loop.states = node.output_count() - loop.scan_outputs;
  loop.result_types = node.output_types();
  if (loop.has_condition) loop.result_types.push_back(DType::boolean);

  const size_t results = loop.result_types.size();
  require(
      inputs.size() > results && std::ranges::equal(inputs.subspan(1, results), loop.result_types),
      "each of the body's results needs an input of its type");
  loop.scan_inputs = count("scan_inputs", inputs.size() - 1 - results);
  require(loop.count_is_size || inputs[0] == DType::i64, "the trip count must be an int64");
  const bool is_length_known = loop.count_is_size && !loop.has_condition;
  require(is_length_known || loop.scan_inputs + loop.scan_outputs == 0,
          "with scan inputs or outputs, the number of iterations must be a size");
  return loop;
}

class DeviceLoop : public Kernel {
 public:
  DeviceLoop(const Node& node, Device& device)
      : input_types_(node.input_types()), loop_(loop_form(node, input_types_)) {
    // Where the node has the trip count, the body has the iteration's number.
    std::vector<DType> body_inputs = input_types_;
    body_inputs[0] = DType::i64;
    Branches body = nested_models(node, {"body"}, body_inputs, loop_.result_types);
    require(body.sides[0].model.computes(), "the body computes nothing");
    // A constant is only where a state starts.
    std::fill_n(body.is_constant.begin(), 1 + loop_.result_types.size(), false);
    executable_ = device.compile(std::move(body));
  }

  void run(Call& call) const override {
    const std::vector<Tensor> inputs = call.inputs(0, input_types_);
    const Shape& count = inputs[0].shape;
    require(loop_.count_is_size ? count.rank() > 0 : count.count() == 1,
            "the trip count cannot have shape ", count);
    for (const Tensor& sliced : std::span(inputs).last(loop_.scan_inputs)) {
      require(count[0] > 0, "a Scan's inputs cannot be empty");
      require(sliced.shape.rank() > 0 && sliced.shape[0] == count[0], "a scan input of shape ",
              sliced.shape, " does not have ", count[0], " rows");
    }
    executable_->run_loop(call, loop_, inputs, outputs_of(call, loop_.result_types));
  }

 private:
  const std::vector<DType> input_types_;
  const LoopForm loop_;
  std::unique_ptr<NestedExecutable> executable_;
};

}  // namespace

const OpDefinition kDeviceIf{"DeviceIf", kAnyInputs, create_kernel<DeviceIf>, true};
const OpDefinition kDeviceLoop{"DeviceLoop", kAnyInputs, create_kernel<DeviceLoop>, true};

}  // namespace ortweld
