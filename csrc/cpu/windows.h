#pragma once

#include "cpu/simd.h"

namespace ortweld::cpu {

// Fills `out` densely with a block of a `windows` term, from one image.
void gather_windows(const MatrixTerm& windows, const char* image, Range rows, Range positions,
                    char* out);

// Whether a term is the windows of a 1x1 convolution, and so the image itself.
bool is_pointwise(const MatrixTerm& windows);

}  // namespace ortweld::cpu
