#include "passes/unrolling.h"

#include <algorithm>
#include <map>
#include <set>

#include "ir/builder.h"
#include "passes/flat_kernel.h"
#include "passes/layout.h"

namespace ortweld::passes {
namespace {

bool is_short(const ir::Type& type) {
  if (type.rank() == 0) return true;
  const ir::Size& last = type.sizes.back();
  return last.is_number() && last.factor > 0 && last.factor <= kMaxUnrolled;
}

bool is_short_reduction(const ir::Program& program, int id) {
  const ir::Instruction& reduce = program[id];
  return reduce.kind == ir::Kind::reduce && reduce.axes[0] == reduce.type.rank() - 1 &&
         is_floating(reduce.type.element) && is_short(program[reduce.operands[0]].type);
}

class Unroller {
 public:
  Unroller(const ir::Program& program, Memory& memory) : program_(program), memory_(memory) {}

  Kernel unroll(int id, int tensor, DType type) {
    const int result = builder_.cast(lower(id, kWhole), type);
    return {.code = flat_kernel(builder_.finish({result})).value(),
            .inputs = inputs_,
            .results = {tensor}};
  }

 private:
  static constexpr int64_t kWhole = -1;

  int lower(int id, int64_t column) {
    const ir::Sizes& sizes = program_[id].type.sizes;
    if (sizes.empty() || sizes.back() == 1) column = kWhole;
    if (const auto known = steps_.find({id, column}); known != steps_.end()) return known->second;
    const int step = compute(id, column);
    steps_[{id, column}] = step;
    return step;
  }

  int compute(int id, int64_t column) {
    ir::Instruction step = program_[id];
    if (const int source = without_reshapes(program_, id);
        program_[source].kind == ir::Kind::constant) {
      return builder_.reshape(builder_.add(program_[source]), step.type.sizes);
    }
    const bool is_here = !memory_.is_stored(id);
    if (is_here && is_short_reduction(program_, id)) return reduce(step);
    if (!is_here || !step.is_elementwise()) {
      inputs_.push_back(column == kWhole ? memory_.buffer_of(id) : memory_.column_of(id, column));
      return builder_.input({inputs_.back().type});
    }
    step.type = {step.type.element};
    for (int& operand : step.operands) operand = lower(operand, column);
    // One side may have come as float32 in place of float16.
    if (step.kind == ir::Kind::select && is_narrow(step.type.element)) {
      step.type.element = DType::f32;
      for (int k : {1, 2}) step.operands[k] = builder_.cast(step.operands[k], DType::f32);
    }
    return builder_.add(step);
  }

  int reduce(const ir::Instruction& reduce) {
    const int operand = reduce.operands[0];
    const int64_t length = program_[operand].type.sizes.back().factor;
    Opcode combine = Opcode::add;
    if (reduce.fold == Fold::max) combine = Opcode::max;
    if (reduce.fold == Fold::min) combine = Opcode::min;
    int total = lower(operand, 0);
    for (int64_t column = 1; column < length; ++column) {
      total = builder_.apply(combine, {total, lower(operand, column)});
    }
    if (reduce.fold != Fold::mean) return total;
    return builder_.apply(Opcode::div,
                          {total, builder_.constant(reduce.type.element, double(length))});
  }

  const ir::Program& program_;
  Memory& memory_;
  ir::Builder builder_;
  std::vector<Buffer> inputs_;
  std::map<std::pair<int, int64_t>, int> steps_;
};

}  // namespace

bool prefers_flat_kernel(const ir::Program& program, int id) {
  const auto is_input = [&](int k) { return program[without_reshapes(program, k)].is_input(); };
  if (!program[id].is_elementwise() && !is_short_reduction(program, id)) return false;
  std::set<int> values{id};
  int64_t copies = 1, steps = 0, inputs = 0;
  for (int k = id; k >= 0; --k) {
    if (!values.contains(k)) continue;
    const ir::Instruction& value = program[k];
    steps += 3;  // with a select's casts, or a reduction's own steps
    inputs += is_input(k);
    if (is_input(k) || program[without_reshapes(program, k)].kind == ir::Kind::constant) continue;
    if (is_short_reduction(program, k)) {
      copies = std::max(copies, 1 + program[value.operands[0]].type.sizes.back().factor);
    } else if (!value.is_elementwise()) {
      return false;
    }
    values.insert(value.operands.begin(), value.operands.end());
  }
  const bool fits = copies * steps <= kMaxInstructions && copies * inputs <= kMaxInputs;
  const ir::Size positions = choose_positions(program, id, is_input);
  const bool is_scalar = positions == ir::product(program[id].type.sizes) && copies == 1;
  return fits && (is_scalar || !fits_rows(program, id, positions, is_input));
}

Kernel unrolled_kernel(const ir::Program& program, Memory& memory, int id, int tensor, DType type) {
  return Unroller(program, memory).unroll(id, tensor, type);
}

}  // namespace ortweld::passes
