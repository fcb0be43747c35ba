// A topk or a nonzero is a kernel of its own, which takes in the arithmetic before it and one
// product. So in topk(2 * dot(x, transpose(x)) - norms) nothing is stored for all pairs of points.
#pragma once

#include "passes/memory.h"

namespace ortweld::passes {

// The kernel of this instruction, without its results.
Kernel selection_kernel(const ir::Program& program, ir::SizeSolver& solver, Memory& memory, int id,
                        ShortDistances distances);

}  // namespace ortweld::passes
