#include "passes/flat_kernel.h"

#include <algorithm>

namespace ortweld::passes {
namespace {

bool is_within_limits(const ir::Program& program) {
  const auto reductions =
      std::ranges::count(program.instructions, ir::Kind::reduce, &ir::Instruction::kind);
  return program.size() <= kMaxInstructions && program.inputs().size() <= kMaxInputs &&
         reductions <= kMaxReductions;
}

}  // namespace

Instruction arithmetic_of(const ir::Instruction& instruction) {
  Instruction step{.type = instruction.type.element,
                   .opcode = instruction.opcode,
                   .saturate = instruction.saturate,
                   .bits = instruction.bits};
  switch (instruction.kind) {
    case ir::Kind::constant:
      step.kind = Kind::constant;
      break;
    case ir::Kind::cast:
      step.kind = Kind::cast;
      break;
    case ir::Kind::select:
      step.kind = Kind::select;
      break;
    case ir::Kind::condition:
      step.kind = Kind::condition;
      break;
    default:
      step.kind = Kind::apply;
  }
  return step;
}

std::optional<Program> flat_kernel(const ir::Program& program) {
  if (!is_within_limits(program)) return std::nullopt;
  Program kernel{.outputs = program.outputs};
  for (const ir::Instruction& instruction : program.instructions) {
    const DType type = instruction.type.element;
    Instruction step;
    if (instruction.kind == ir::Kind::input) {
      step = {.kind = Kind::input, .type = type, .number = int(kernel.input_types.size())};
      kernel.input_types.push_back(type);
    } else if (instruction.kind == ir::Kind::reshape) {
      step = {.kind = Kind::scalar, .type = type, .number = instruction.type.rank()};
    } else if (instruction.kind == ir::Kind::reduce) {
      step = {.kind = Kind::reduce, .type = type, .fold = instruction.fold};
    } else {
      step = arithmetic_of(instruction);
    }
    if (instruction.kind == ir::Kind::select) step.strategy = instruction.strategy;
    step.operands = instruction.operands;
    kernel.instructions.push_back(std::move(step));
  }
  return kernel;
}

}  // namespace ortweld::passes
