#include "passes/selection.h"

#include <numeric>

#include "passes/unrolling.h"

namespace ortweld::passes {
namespace {

Selection::Operand extent_of(const ir::Sizes& shape) {
  return {shape.size() > 1 && shape.end()[-2] != 1, !shape.empty() && shape.back() != 1};
}

// Where a factor lies, and the order of its axes if it is read through a transpose.
Buffer factor_buffer(const ir::Program& program, Memory& memory, int id, std::vector<int>& order) {
  const bool is_transposed = program[id].kind == ir::Kind::transpose;
  if (is_transposed) order = program[id].axes;
  const Buffer buffer = memory.buffer_of(is_transposed ? program[id].operands[0] : id);
  require(buffer.type == DType::f32, "a selection multiplies only in f32");
  return buffer;
}

bool keeps_last_axis(std::span<const int> order) {
  return order.empty() || order.back() + 1 == std::ssize(order);
}

// The axis counts from the end. It has the size 1, if it is there at all.
Buffer without_axis(Buffer buffer, size_t axis) {
  if (buffer.shape.size() >= axis) buffer.shape.erase(buffer.shape.end() - axis);
  return buffer;
}

}  // namespace

// The program grows meanwhile, so its instructions are copied.
Kernel selection_kernel(const ir::Program& program, ir::SizeSolver& solver, Memory& memory, int id,
                        ShortDistances distances) {
  const ir::Instruction instruction = program[id];
  const ir::Type scores = program[instruction.operands[0]].type;
  require(id < kMaxInstructions, "more than ", kMaxInstructions, " instructions before a '",
          instruction.name(), "'");
  UnrolledScores unrolled = unrolled_scores(program, memory, instruction.operands[0], distances);
  SelectionCode code{{std::move(unrolled.code)}};
  Selection& selection = code.selection;
  std::vector<Buffer>& inputs = unrolled.inputs;
  for (const Buffer& input : inputs) selection.operands.push_back(extent_of(input.shape));
  if (!instruction.numbers.empty()) {
    selection.count = int(instruction.numbers[0]);
    selection.wants_largest = instruction.numbers[1] != 0;
  }
  if (unrolled.dot) {
    const auto [left, right, subtracts, input] = *unrolled.dot;
    const int64_t depth = solver.fix(program[left].type.sizes.back()).value();
    require(depth > 0 && depth <= kMaxSelectionDepth,
            "a selection's product needs a depth from 1 to ", kMaxSelectionDepth);
    selection.depth = int(depth);
    selection.subtracts = subtracts;
    selection.product = input;
    selection.operands[input] = {true, true};
    if (subtracts) {
      inputs[input] = without_axis(memory.buffer_of(left), 2);
      inputs.push_back(without_axis(memory.buffer_of(right), 3));
      code.right_order.resize(inputs.back().shape.size());
      std::iota(code.right_order.begin(), code.right_order.end(), 0);
      std::swap(code.right_order.end()[-1], code.right_order.end()[-2]);
    } else {
      inputs[input] = factor_buffer(program, memory, left, code.left_order);
      inputs.push_back(factor_buffer(program, memory, right, code.right_order));
    }
    selection.left_is_dense_in_depth = keeps_last_axis(code.left_order);
    selection.right_is_dense_in_depth = !keeps_last_axis(code.right_order);
  }
  inputs.push_back({Buffer::kShapeOnly, scores.element, 0, scores.sizes});
  return {.code = std::move(code), .inputs = std::move(inputs)};
}

}  // namespace ortweld::passes
