#pragma once

#include "cpu/simd.h"

namespace ortweld::cpu {

// Copies the positions in `range` of a strided operand to the start of `target`.
void copy_strided(DType type, const void* source, const Shape& sizes, const Strides& strides,
                  Range range, void* target);

}  // namespace ortweld::cpu
