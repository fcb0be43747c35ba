#pragma once

#include "cpu/matmul.h"

namespace ortweld::cpu {

// Cuts the result into tiles, and spreads them over the thread pool.
void compute(Context& context, MatrixTerm term, int64_t batches, Placement target,
             Bf16Choice choice);

}  // namespace ortweld::cpu
