// A bf16 product of modest depth and width, of which nothing follows but the rounding. Passes of
// their own to round it and to wait for memory would take as long as its arithmetic. So it is
// rounded straight from the registers, while the next rows arrive.
#pragma once

#include "cpu/matmul.h"

namespace ortweld::cpu {

// It does nothing, and gives false, for any other term.
bool compute_lone_product(Context& context, const MatrixTerm& term, int64_t batches,
                          const Placement& target, Bf16Choice choice);

}  // namespace ortweld::cpu
