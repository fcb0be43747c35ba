// Chooses how a program runs. It looks at nothing but the program, so every run takes the same way.
#pragma once

#include "ir/program.h"

namespace ortweld::passes {

enum class Schedule {
  flat,      // all elementwise, with branches and whole reductions: passes/flat_kernel.h
  matrices,  // large products, and the work around them: passes/steps.h
  moves,     // by a mask or by corners: runtime/move_runner.h
  scan,      // a loop around a program of rows: passes/scan.h
  rows,      // the rest, with products by small matrices: passes/partition.h
};

// Throws if none can hold the program.
Schedule choose_schedule(const ir::Program& program);

// Whether it gives an element from one element of each operand.
bool is_pointwise(const ir::Instruction& instruction);

}  // namespace ortweld::passes
