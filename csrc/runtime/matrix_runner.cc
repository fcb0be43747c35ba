#include "runtime/matrix_runner.h"

#include <algorithm>

#include "core/live_objects.h"
#include "core/program_shapes.h"
#include "ir/shapes.h"
#include "ir/text.h"

namespace ortweld {
namespace {

std::vector<Tensor> pick(std::span<const Tensor> values, std::span<const int> ids) {
  std::vector<Tensor> picked;
  picked.reserve(ids.size());
  for (int id : ids) picked.push_back(values[id]);
  return picked;
}

ir::Type type_of(const Tensor& tensor) {
  return {tensor.type, {tensor.shape.begin(), tensor.shape.end()}, false};
}

Shape result_shape(const passes::Step& step, std::span<const Tensor> values,
                   ir::ShapeInference& inference) {
  const ir::Instruction& instruction = step.instruction;
  if (step.kernel) {
    ProgramShapes shapes = infer_shapes(*step.kernel, pick(values, instruction.operands));
    if (shapes.problem) fail(*shapes.problem);
    return std::move(shapes.outputs[0]);
  }
  std::vector<ir::Type> operands;
  operands.reserve(instruction.operands.size());
  for (int id : instruction.operands) {
    // Only ONNX's Reshape gives a negative size a meaning.
    if (instruction.numbers.empty()) values[id].shape.count();
    operands.push_back(type_of(values[id]));
  }
  if (step.transposes_right) {
    require(operands[1].rank() == 2, "cannot transpose ", values[instruction.operands[1]].shape,
            " by 2 axes");
    std::ranges::reverse(operands[1].sizes);
  }
  const ir::Type type = inference.settle(instruction.type, inference.derive(instruction, operands));
  Shape shape(type.sizes.size());
  std::ranges::transform(type.sizes, shape.begin(), &ir::Size::factor);
  shape.count();  // rejects negative and absurd sizes
  return shape;
}

std::vector<Tensor> allocate_outputs(const CompiledSteps& side, std::span<const Tensor> values,
                                     const Allocate& allocate) {
  std::vector<Tensor> outputs = pick(values, side.outputs);
  for (size_t k = 0; k < outputs.size(); ++k) outputs[k].data = allocate(k, outputs[k].shape).data;
  return outputs;
}

// Gives each step memory: an output's own, or scratch.
void place(const CompiledSteps& side, Context& context, std::span<Tensor> values,
           std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  for (size_t k = 0; k < inputs.size(); ++k) values[k].data = inputs[k].data;
  for (size_t k = 0; k < outputs.size(); ++k) values[side.outputs[k]].data = outputs[k].data;
  for (size_t id = 0; id < values.size(); ++id) {
    if (side.steps[id].instruction.is_input() || values[id].data) continue;
    values[id].data = context.scratch(values[id].bytes());
  }
}

}  // namespace

// The steps and their shapes, for all nodes that have one program.
class MatrixRunner::Shared {
 public:
  using Values = std::vector<Tensor>;

  Shared(const ir::Program& program, const passes::Storage& storage, bool computes_terms)
      : cut(passes::cut_into_steps(program, storage, computes_terms)),
        size_names_(program.size_names) {}

  // Each step's value, with its shape and without memory. Throws if shapes clash.
  std::shared_ptr<const Values> values_for(int side, std::span<const Tensor> inputs) const {
    constexpr size_t kMaxRemembered = 8;
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<const Values>>& recent = recent_[side];
    for (const std::shared_ptr<const Values>& values : recent) {
      const std::span known(values->data(), inputs.size());
      if (std::ranges::equal(known, inputs, {}, &Tensor::shape, &Tensor::shape)) return values;
    }
    if (recent.size() == kMaxRemembered) recent.erase(recent.begin());
    return recent.emplace_back(std::make_shared<Values>(infer(cut.sides[side], inputs)));
  }

  const passes::MatrixProgram cut;

 private:
  Values infer(const passes::Steps& side, std::span<const Tensor> inputs) const {
    ir::SizeSolver solver;
    ir::ShapeInference inference(solver, size_names_, true);
    Values values;
    values.reserve(side.steps.size());
    for (const passes::Step& step : side.steps) {
      const ir::Type& type = step.instruction.type;
      if (!step.instruction.is_input()) {
        values.push_back({nullptr, type.element, result_shape(step, values, inference)});
        continue;
      }
      const Tensor& input = inputs[values.size()];
      if (!type.is_open || type.rank() > 0) inference.settle(type, type_of(input));
      values.push_back({nullptr, type.element, input.shape});
    }
    return values;
  }

  std::vector<std::string> size_names_;
  mutable std::mutex mutex_;
  mutable std::vector<std::shared_ptr<const Values>> recent_[2];
};

MatrixRunner::MatrixRunner(const ir::Program& program, const passes::Storage& storage,
                           Device& device)
    : device_(device) {
  const bool computes_terms = device.computes_terms();
  const std::tuple key(ir::print(program), storage.inputs, storage.outputs, computes_terms);
  shared_ = LiveObjects<std::remove_const_t<decltype(key)>, const Shared>::find_or_make(
      key, [&] { return std::make_shared<Shared>(program, storage, computes_terms); });
  for (const passes::Steps& steps : shared_->cut.sides) {
    CompiledSteps& side = sides_.emplace_back(CompiledSteps{steps.steps, steps.outputs});
    for (const passes::Step& step : side.steps) {
      side.executables.push_back(step.kernel ? device.compile(*step.kernel) : nullptr);
    }
  }
}

void MatrixRunner::run(Context& context, std::span<const Tensor> inputs,
                       const Allocate& allocate) const {
  if (sides_.size() == 1) return run_side(0, context, inputs, allocate);
  const Tensor& condition = inputs[shared_->cut.condition];
  require(condition.shape.count() == 1, "a condition must have one element, but has the shape ",
          condition.shape);
  const auto* flag = static_cast<const Bool*>(condition.data);
  if (!device_.computes_terms() && branch_on_device(flag, context, inputs, allocate)) return;
  run_side(device_.read(context, flag) ? 0 : 1, context, inputs, allocate);
}

void MatrixRunner::run_side(int number, Context& context, std::span<const Tensor> inputs,
                            const Allocate& allocate) const {
  const CompiledSteps& side = sides_[number];
  const std::shared_ptr<const Shared::Values> shapes = shared_->values_for(number, inputs);
  const std::vector<Tensor> outputs = allocate_outputs(side, *shapes, allocate);
  if (device_.computes_terms())
    return run_by_tiles(side, context, device_, *shapes, inputs, outputs);
  std::vector<Tensor> values = *shapes;
  place(side, context, values, inputs, outputs);
  launch(side, context, values, context.scratch(device_.prepare_matmul()));
}

// Both sides get their memory first, so that a CUDA graph can record them. It does nothing if the
// outputs' shapes, or whether the run fails, depend on the side taken.
bool MatrixRunner::branch_on_device(const Bool* flag, Context& context,
                                    std::span<const Tensor> inputs,
                                    const Allocate& allocate) const {
  std::vector<Tensor> values[2];
  try {
    for (int k : {0, 1}) values[k] = *shared_->values_for(k, inputs);
  } catch (const Error&) {
    return false;
  }
  const auto are_alike = [&](int a, int b) { return values[0][a].shape == values[1][b].shape; };
  if (!std::ranges::equal(sides_[0].outputs, sides_[1].outputs, are_alike)) return false;
  const std::vector<Tensor> outputs = allocate_outputs(sides_[0], values[0], allocate);
  for (int k : {0, 1}) place(sides_[k], context, values[k], inputs, outputs);
  void* workspace = context.scratch(device_.prepare_matmul());
  const auto launch_side = [&](Context& side_context, bool taken) {
    launch(sides_[!taken], side_context, values[!taken], workspace);
  };
  device_.branch(context, {flag, launch_side});
  return true;
}

void MatrixRunner::launch(const CompiledSteps& side, Context& context,
                          std::span<const Tensor> values, void* workspace) const {
  for (size_t id = 0; id < values.size(); ++id) {
    const passes::Step& step = side.steps[id];
    const Tensor& result = values[id];
    if (step.instruction.is_input() || result.shape.count() == 0) continue;
    const std::vector<Tensor> operands = pick(values, step.instruction.operands);
    if (step.kernel) {
      side.executables[id]->run(context, {operands, {&result, 1}, {}});
    } else if (step.instruction.is_view()) {
      const View view = moved(View(operands[0]), step.instruction, result.shape).value();
      device_.copy(context, view.type, view.data, view.layout(), result.data);
    } else {
      require(operands[1].shape.rank() == 2, "only the CPU multiplies by a batch of matrices");
      const int64_t n = result.shape.back();
      device_.matmul(context, {step.arithmetic, result.shape.count() / n, n,
                               operands[0].shape.back(), step.transposes_right, operands[0].data,
                               operands[1].data, static_cast<float*>(result.data), workspace});
    }
  }
}

}  // namespace ortweld
