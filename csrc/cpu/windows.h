#pragma once

#include "cpu/simd.h"

namespace ortweld::cpu {

// Fills `out` densely with a block of a `windows` term, from one image.
void gather_windows(const MatrixTerm& windows, const char* image, Range rows, Range positions,
                    char* out);

}  // namespace ortweld::cpu
