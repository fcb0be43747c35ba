// The flat schedule: elementwise work with branches, and reductions of whole tensors. Its kernels
// take any shapes, so such a program needs no key.
#pragma once

#include "ir/program.h"

namespace ortweld::passes {

// For a program whose instructions all fit this schedule. Nothing if it is over a limit.
std::optional<Program> flat_kernel(const ir::Program& program);

// The kernel's form of a constant, an opcode, a cast or a choice, without its operands.
Instruction arithmetic_of(const ir::Instruction& instruction);

}  // namespace ortweld::passes
