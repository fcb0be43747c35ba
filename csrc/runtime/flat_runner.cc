#include "runtime/flat_runner.h"

#include <algorithm>

#include "core/hoisting.h"

namespace ortweld {

FlatRunner::FlatRunner(const Program& program, Device& device)
    : device_(device), executable_(device.compile(program)) {
  std::vector<bool> is_reduced;
  for (const Instruction& instruction : program.instructions) {
    is_reduced.push_back(
        instruction.kind == Kind::reduce ||
        std::ranges::any_of(instruction.operands, [&](int k) { return is_reduced[k]; }));
  }
  for (size_t k = 0; k < program.outputs.size(); ++k) {
    if (is_reduced[program.outputs[k]]) reduced_outputs_.push_back(k);
  }
}

void FlatRunner::run(Context& context, std::span<const Tensor> inputs,
                     const Allocate& allocate) const {
  const ProgramShapes shapes = infer_shapes(program(), inputs);
  if (shapes.problem) return run_taken_side(context, inputs, allocate, *shapes.problem);
  if (std::ranges::count(shapes.outputs, shapes.outputs[0]) != std::ssize(shapes.outputs)) {
    return run_by_shape(context, inputs, allocate, shapes.outputs);
  }
  const std::vector<int> hoisted = values_to_hoist(program(), shapes, device_.launch_cost());
  if (!hoisted.empty()) return run_after(hoisted, context, inputs, allocate);
  std::vector<Tensor> outputs;
  for (const Shape& shape : shapes.outputs) outputs.push_back(allocate(outputs.size(), shape));
  if (shapes.outputs[0].count() > 0)
    executable_->run(context, {inputs, outputs, shapes.reductions});
}

const FlatRunner& FlatRunner::relative(Relative key) const {
  const std::lock_guard lock(mutex_);
  if (const auto known = relatives_.find(key); known != relatives_.end()) return *known->second;
  const auto& [relation, values] = key;
  const Program made = relation == Relation::slice ? program().slice(values)
                       : relation == Relation::given
                           ? program().given(values)
                           : program().decide(values[0], relation == Relation::decide_true);
  return *(relatives_[key] = std::make_unique<FlatRunner>(made, device_));
}

// The last `if` lies under no other, so this run does depend on it.
void FlatRunner::run_taken_side(Context& context, std::span<const Tensor> inputs,
                                const Allocate& allocate, const std::string& problem) const {
  int last = program().size() - 1;
  while (last >= 0 && program()[last].kind != Kind::condition) --last;
  require(last >= 0, problem);
  Bool* flag = context.scratch_array<Bool>(1);
  const auto place_flag = [&](size_t, const Shape& shape) {
    require(shape.count() == 1, "a condition must have one element, but has the shape ", shape);
    return Tensor{flag, DType::boolean, shape};
  };
  relative({Relation::slice, {program()[last].operands[0]}}).run(context, inputs, place_flag);
  const Relation side =
      device_.read(context, flag) ? Relation::decide_true : Relation::decide_false;
  relative({side, {last}}).run(context, inputs, allocate);
}

// Computes some values first, each at its own size.
void FlatRunner::run_after(const std::vector<int>& values, Context& context,
                           std::span<const Tensor> inputs, const Allocate& allocate) const {
  std::vector<Tensor> all(inputs.begin(), inputs.end());
  for (int id : values) all.push_back({nullptr, program()[id].type, {}});
  relative({Relation::slice, values}).run(context, inputs, [&](size_t k, const Shape& shape) {
    Tensor& tensor = all[inputs.size() + k];
    tensor.shape = shape;
    tensor.data = context.scratch(tensor.bytes());
    return tensor;
  });
  relative({Relation::given, values}).run(context, all, allocate);
}

void FlatRunner::run_by_shape(Context& context, std::span<const Tensor> inputs,
                              const Allocate& allocate, std::span<const Shape> shapes) const {
  // Reductions that several shapes need come first, or each would repeat them.
  const auto is_other = [&](size_t k) { return shapes[k] != shapes[reduced_outputs_[0]]; };
  if (std::ranges::any_of(reduced_outputs_, is_other)) {
    std::vector<int> reductions;
    for (int id = 0; id < program().size(); ++id) {
      if (program()[id].kind == Kind::reduce) reductions.push_back(id);
    }
    return run_after(reductions, context, inputs, allocate);
  }
  for (size_t first = 0; first < shapes.size(); ++first) {
    if (std::ranges::find(shapes, shapes[first]) != shapes.begin() + first) continue;
    std::vector<size_t> positions;
    std::vector<int> results;
    for (size_t k = first; k < shapes.size(); ++k) {
      if (shapes[k] != shapes[first]) continue;
      positions.push_back(k);
      results.push_back(program().outputs[k]);
    }
    relative({Relation::slice, std::move(results)})
        .run(context, inputs,
             [&](size_t k, const Shape& shape) { return allocate(positions[k], shape); });
  }
}

}  // namespace ortweld
