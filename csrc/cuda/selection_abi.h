// What the host and a rendered selection agree on. NVRTC reads this file too.
#pragma once

#include "core/matrices.h"
#include "core/ranks.h"
#include "cuda/fused_abi.h"

namespace ortweld::cuda {

// A block's tile of pairs. Each warp has kSelectionWarpRows rows of it.
inline constexpr int kSelectionThreads = 256, kSelectionWarpRows = 8;
inline constexpr int kSelectionRows = kSelectionThreads / 32 * kSelectionWarpRows;
inline constexpr int kSelectionColumns = 128;

// A run is one row's segment of columns. In the kernel's arguments, the operands follow.
struct SelectionHeader {
  Space space;
  int64_t rows, columns;
  int64_t segment_length, segments;

  float* values;
  int64_t* indices;
  Rank* run_ranks;      // the best of each run, if a row has several
  int64_t* run_starts;  // first how many pairs each run has, and then where they go
  int64_t total;
};

}  // namespace ortweld::cuda
