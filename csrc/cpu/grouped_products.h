// Grouped products on the CPU. Rows are sorted by group, so each matrix is read once, in place.
#pragma once

#include "cpu/matmul.h"

namespace ortweld::cpu {

void multiply_groups(Context& context, Device& device, const GroupedProduct& product,
                     Bf16Choice choice);

}  // namespace ortweld::cpu
