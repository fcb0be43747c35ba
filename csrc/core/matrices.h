// A batch of matrices where it lies, in the form that a kernel takes as an argument. NVRTC reads
// this file too.
#pragma once

#include "core/portable.h"

namespace ortweld {

// Strides count elements.
struct Matrices {
  static constexpr int kMaxAxes = 3;

  const void* data = nullptr;
  int64_t row_stride = 0, column_stride = 0;
  int64_t axes = 0;  // of the batch, innermost first
  int64_t sizes[kMaxAxes] = {}, strides[kMaxAxes] = {};

  ORTWELD_INLINE int64_t offset_of(int64_t index) const {
    int64_t offset = 0;
    int axis = 0;
    for (; axis + 1 < axes; ++axis) {
      offset += index % sizes[axis] * strides[axis];
      index /= sizes[axis];
    }
    return offset + index * strides[axis];
  }
};

}  // namespace ortweld
