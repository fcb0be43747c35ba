// What the host and a rendered selection agree on. NVRTC reads this file too.
#pragma once

#include "core/matrices.h"
#include "core/ranks.h"
#include "cuda/fused_abi.h"

namespace ortweld::cuda {

inline constexpr int kSelectionWarpRows = 8;

// A block's tile of pairs. Each warp has kSelectionWarpRows rows of it.
struct SelectionTile {
  int rows, columns;

  ORTWELD_INLINE constexpr int threads() const { return rows / kSelectionWarpRows * 32; }
};

inline constexpr SelectionTile kLargeTile{64, 128}, kSmallTile{16, 32};

// Up to this many columns, one thread finds the true pairs of a row. The tile is then small.
inline constexpr int kThreadColumns = 8;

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
