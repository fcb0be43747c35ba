// What kernels tell the host about indices and conditions. NVRTC reads this file too.
#pragma once

#include "core/portable.h"

namespace ortweld::cuda {

enum class Posted : int { nothing, no, yes };

struct Findings {
  // Written in one piece, so that the two belong together when many threads report.
  struct alignas(16) BadIndex {
    int64_t value, limit_plus_one;
  } bad;
  int unsorted;
  Posted flag;
};

// The index at a position that only pads a `compact` to the length of its mask. It is in no row of
// any table, so kernels skip it. In a node that expects it, it is no error.
inline constexpr int32_t kPadding = -0x7fff5a5b;

// What kernels are given. Without findings it does nothing.
struct Reporter {
  Findings* findings;
  bool skips_padding = false;

  ORTWELD_INLINE bool is_padding(int64_t index) const { return skips_padding && index == kPadding; }

  ORTWELD_INLINE void operator()(int64_t index, int64_t limit) const {
    if (findings != nullptr && !is_padding(index)) findings->bad = {index, limit + 1};
  }
};

}  // namespace ortweld::cuda
