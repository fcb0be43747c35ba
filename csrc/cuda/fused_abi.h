// What the host and a rendered program agree on. NVRTC reads this file too.
#pragma once

#include "core/portable.h"

namespace ortweld::cuda {

// After collapsing.
inline constexpr int kMaxRank = 8;
inline constexpr int kMaxCooperatingBlocks = 1024;

// A pass's space. In the kernel's arguments, kMaxRank strides per input follow it.
struct Space {
  int64_t count;
  int64_t rank;
  int64_t sizes[kMaxRank];
};

// Where the blocks of a launch meet after a reduction. It starts zeroed, and launches leave it
// ready for the next.
struct Meeting {
  unsigned arrived, generation;
  // Reductions take turns between the two: one is being read while the next is written.
  uint64_t totals[2][kMaxCooperatingBlocks];
};

}  // namespace ortweld::cuda
