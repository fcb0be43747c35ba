#include "passes/steps.h"

#include <algorithm>
#include <map>
#include <set>

#include "passes/flat_kernel.h"
#include "passes/schedules.h"

namespace ortweld::passes {
namespace {

// ORT may have upcast a float16 tensor. An integer that imitates a type counts as that type.
DType type_in_memory(DType storage, DType type) { return storage == DType::f32 ? storage : type; }

class StepCutter {
 public:
  StepCutter(const ir::Program& program, const Storage& storage, bool computes_terms)
      : program_(program), storage_(storage), computes_terms_(computes_terms) {
    for (int id : program.inputs()) {
      ir::Instruction input = program[id];
      input.type.element = type_in_memory(storage.inputs[steps_.size()], input.type.element);
      step_ids_[id] = int(steps_.size());
      steps_.push_back({std::move(input)});
    }
  }

  Steps cut(std::span<const int> results) {
    std::vector<int> outputs;
    for (int id : results) {
      const DType type =
          type_in_memory(storage_.outputs[outputs.size()], program_[id].type.element);
      const int step = step_of(id);
      const bool is_free = !program_[id].is_input() && std::ranges::count(outputs, step) == 0;
      outputs.push_back(is_free && type_of(step) == type ? step : add_cast(step, type));
    }
    return {std::move(steps_), std::move(outputs)};
  }

 private:
  DType type_of(int step) const { return steps_[step].instruction.type.element; }

  // A step is counted before its operands are made, which also bounds the recursion.
  void count_step() {
    constexpr int kMaxSteps = 256;
    require(++step_count_ <= kMaxSteps, "more than ", kMaxSteps, " steps");
  }

  int add(Step step) {
    steps_.push_back(std::move(step));
    return int(steps_.size()) - 1;
  }

  int add_kernel(Program kernel, std::vector<int> operands, DType type) {
    std::vector<DType> types;
    for (int step : operands) types.push_back(type_of(step));
    return add({{ir::Kind::apply, {type}, std::move(operands)}, kernel.adapt(types, {&type, 1})});
  }

  int add_cast(int step, DType type) {
    count_step();
    const DType from = type_of(step);
    return add_kernel({{{Kind::input, from}, {Kind::cast, type, {0}}}, {from}, {1}}, {step}, type);
  }

  int step_of(int id) {
    if (!step_ids_.contains(id)) {
      count_step();
      const int step = is_pointwise(program_[id]) ? add_elementwise(id) : add_whole(program_[id]);
      step_ids_[id] = step;
    }
    return step_ids_[id];
  }

  // Work that two steps share is done by both, which costs less than storing it.
  int add_elementwise(int result) {
    std::set<int> ids{result};
    for (auto id = ids.end(); id != ids.begin();) {
      const ir::Instruction& instruction = program_[*--id];
      if (is_pointwise(instruction))
        ids.insert(instruction.operands.begin(), instruction.operands.end());
    }
    ir::Program part{.outputs = {int(ids.size()) - 1}};
    std::map<int, int> new_ids;
    std::vector<int> operands;
    for (int id : ids) {
      ir::Instruction instruction = program_[id];
      if (!is_pointwise(instruction)) {
        operands.push_back(step_of(id));
        instruction = {ir::Kind::input, {instruction.type.element}};
      }
      for (int& operand : instruction.operands) operand = new_ids[operand];
      new_ids[id] = part.size();
      part.instructions.push_back(std::move(instruction));
    }
    const std::optional<Program> kernel = flat_kernel(part);
    require(kernel.has_value(), "a step has more than ", kMaxInstructions, " instructions or ",
            kMaxInputs, " inputs");
    return add_kernel(*kernel, std::move(operands), program_[result].type.element);
  }

  int add_whole(const ir::Instruction& whole) {
    require(whole.kind != ir::Kind::condition,
            "beside products, 'if's must give all the outputs and nothing else");
    require(computes_terms_ || whole.is_view() || whole.kind == ir::Kind::dot,
            "only the CPU runs this '", whole.name(), "'");
    if (whole.is_product()) return add_product(whole);
    ir::Instruction instruction = whole;
    for (int& operand : instruction.operands) operand = step_of(operand);
    if (whole.kind == ir::Kind::concat) unify_types(instruction.operands);
    instruction.type.element = type_of(instruction.operands[0]);
    return add({std::move(instruction)});
  }

  int add_product(const ir::Instruction& product) {
    Step step{product, {}, program_[product.operands[0]].type.element};
    std::vector<int>& factors = step.instruction.operands;
    const ir::Instruction& right = program_[factors[1]];
    step.transposes_right = product.kind == ir::Kind::dot && right.kind == ir::Kind::transpose &&
                            right.axes == std::vector{1, 0};
    if (step.transposes_right) factors[1] = right.operands[0];
    for (int& factor : factors) {
      factor = step_of(computes_terms_ ? before_widening(factor) : factor);
      if (type_of(factor) == DType::f32) step.arithmetic = DType::f32;
    }
    if (!computes_terms_) unify_types(factors);
    return add(std::move(step));
  }

  int before_widening(int id) const {
    if (program_[id].kind != ir::Kind::cast || program_[id].type.element != DType::f32) return id;
    const int source = program_[id].operands[0];
    const DType type = program_[source].type.element;
    const bool is_half = type == DType::f16 || type == DType::bf16;
    return is_half && !is_pointwise(program_[source]) ? source : id;
  }

  // If one of them is float32, all become so.
  void unify_types(std::vector<int>& steps) {
    const auto is_wide = [&](int step) { return type_of(step) == DType::f32; };
    if (std::ranges::none_of(steps, is_wide)) return;
    for (int& step : steps) {
      if (!is_wide(step)) step = add_cast(step, DType::f32);
    }
  }

  const ir::Program& program_;
  const Storage& storage_;
  bool computes_terms_;
  int step_count_ = 0;
  std::vector<Step> steps_;
  std::map<int, int> step_ids_;  // by instruction
};

}  // namespace

MatrixProgram cut_into_steps(const ir::Program& program, const Storage& storage,
                             bool computes_terms) {
  const auto cut = [&](std::span<const int> results) {
    return StepCutter(program, storage, computes_terms).cut(results);
  };
  std::set<int> conditions;
  std::vector<int> then_results, else_results;
  for (int id : program.outputs) {
    if (program[id].kind != ir::Kind::condition) return {{cut(program.outputs)}};
    conditions.insert(program[id].operands[0]);
    then_results.push_back(program[id].operands[1]);
    else_results.push_back(program[id].operands[2]);
  }
  const std::vector<int> inputs = program.inputs();
  const auto condition = std::ranges::find(inputs, *conditions.begin());
  require(conditions.size() == 1 && condition != inputs.end(),
          "beside products, all 'if's must have one condition, which is an input");
  return {{cut(then_results), cut(else_results)}, int(condition - inputs.begin())};
}

}  // namespace ortweld::passes
