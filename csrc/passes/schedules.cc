#include "passes/schedules.h"

#include <algorithm>

#include "core/row_program.h"
#include "passes/flat_kernel.h"

namespace ortweld::passes {
namespace {

bool suits_flat(const ir::Instruction& instruction) {
  using enum ir::Kind;
  const ir::Kind kind = instruction.kind;
  return is_pointwise(instruction) || kind == input || kind == condition ||
         (kind == reduce && instruction.axes.empty());
}

bool suits_rows(const ir::Instruction& instruction) {
  using enum ir::Kind;
  const ir::Kind kind = instruction.kind;
  if (kind == sample || instruction.is_selection()) return true;
  if (kind == reduce || kind == concat) return !instruction.axes.empty();
  return kind != condition && kind != softmax && instruction.numbers.empty();
}

bool suits_matrices(const ir::Instruction& instruction) {
  using enum ir::Kind;
  const ir::Kind kind = instruction.kind;
  if (instruction.is_grouped_dot()) return false;
  if (kind == sample || instruction.is_selection()) return false;
  if (kind != slice && kind != concat) return kind != gather && kind != scatter && kind != reduce;
  const ir::Type& type = instruction.type;
  const bool is_along_last =
      instruction.axes.empty() || (!type.is_open && instruction.axes[0] == type.rank() - 1);
  return is_along_last && instruction.range.step == 1;
}

// A row kernel is compiled for its matrices' sizes, so it is chosen only for those that are stated.
bool is_small_matrix(const ir::Type& type) {
  const ir::Size count = ir::product(type.sizes);
  return !type.is_open && type.rank() == 2 && count.is_number() && count.factor <= kMaxMatrixSize;
}

}  // namespace

bool is_pointwise(const ir::Instruction& instruction) {
  const bool reshapes_one_element = instruction.kind == ir::Kind::reshape &&
                                    instruction.operands.size() == 1 &&
                                    ir::product(instruction.type.sizes) == 1;
  return instruction.kind == ir::Kind::constant || instruction.is_elementwise() ||
         reshapes_one_element;
}

Schedule choose_schedule(const ir::Program& program) {
  if (program.has(ir::Kind::scan)) return Schedule::scan;
  if (std::ranges::any_of(program.instructions, &ir::Instruction::is_move)) return Schedule::moves;
  const auto all = [&](auto fits) { return std::ranges::all_of(program.instructions, fits); };
  const auto is_small = [&](const ir::Instruction& instruction) {
    return instruction.kind != ir::Kind::dot ||
           is_small_matrix(program[instruction.operands[1]].type);
  };
  const bool is_for_rows = all(suits_rows) && all(is_small);
  if (!is_for_rows && !all(suits_flat) && all(suits_matrices)) return Schedule::matrices;

  require(program.outputs.size() <= kMaxOutputs, "more than ", kMaxOutputs, " outputs");
  if (all(suits_flat) && flat_kernel(program)) return Schedule::flat;
  const auto misfit = std::ranges::find_if_not(program.instructions, suits_rows);
  if (misfit == program.instructions.end()) return Schedule::rows;
  require(!all(suits_flat), "a program with an 'if' or a whole 'reduce' has at most ",
          kMaxInstructions, " instructions, ", kMaxInputs, " inputs and ", kMaxReductions,
          " reductions");
  fail("the '", misfit->name(), "' of %", misfit - program.instructions.begin(),
       " cannot share a program with these other instructions");
}

}  // namespace ortweld::passes
