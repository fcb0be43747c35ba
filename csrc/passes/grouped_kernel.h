// A `dot` by an index is a kernel of its own, which visits its rows group by group. It reads
// repeated rows, gathered rows and transposed matrices where they lie.
#pragma once

#include "passes/memory.h"

namespace ortweld::passes {

// Whether the value is such a product, perhaps rounded to the type of its matrices.
bool is_grouped_product(const ir::Program& program, int id);

// The kernel that stores it in a tensor of that type.
Kernel grouped_kernel(const ir::Program& program, Memory& memory, int id, int tensor, DType type);

}  // namespace ortweld::passes
