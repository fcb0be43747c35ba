// bf16 has so few values that a costly function of one is faster to look up than to compute.
#pragma once

#include "cpu/simd.h"

namespace ortweld::cpu {

// A loop with the bits of the opcode's own, for floats that hold bf16 values. Most have none.
BlockLoop tabulated(Opcode opcode);

}  // namespace ortweld::cpu
