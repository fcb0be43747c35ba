// What the host and a rendered stage agree on. NVRTC reads this file too.
#pragma once

#include "core/segments.h"
#include "cuda/findings.h"

namespace ortweld::cuda {

inline constexpr int kWarp = 32;
// A product works on blocks of this many elements of a row, which lie over this many lanes.
inline constexpr int kProductBlock = 16, kProductLanes = 4;

// A row over the lanes that share it: in each step, a lane takes a pack of `length` adjacent
// elements. Where there are lanes to spare, neighbours repeat a pack, and the first one owns it.
struct Distribution {
  int lanes, length, packs, repeats;

  ORTWELD_INLINE int steps() const { return int(ceil_div(packs, lanes)); }
  ORTWELD_INLINE int pack(int step, int lane) const { return step * lanes + lane / repeats; }
  ORTWELD_INLINE int first(int step, int lane) const {
    return lesser(pack(step, lane), packs - 1) * length;
  }
  ORTWELD_INLINE bool owns(int step, int lane) const {
    return lane % repeats == 0 && pack(step, lane) < packs;
  }
};

// A plan's slots are cut into runs of one length, whatever rows they belong to, so that hubs and
// short rows make equal work. A row that crosses runs leaves a partial result in each, and a second
// launch joins those in order.
struct Runs {
  int32_t length, count;
  void* partials;      // two a run: for the row that it goes on with, and for the last it begins
  int32_t* last_rows;  // the latter row, or -1
};

// In the kernel's arguments, the stage's indices, sources, targets, images and motions follow, at
// least one of each.
struct StageHeader {
  int64_t count, iterations;
  Reporter report;
  int32_t positions_per_warp;  // without a plan
  int32_t warps;               // of work, which the blocks of a stage with products share out

  int32_t rows;
  Plan plan;
  const int32_t* owners;  // the row of each slot, or -1
  Runs runs;
  char* overflow;  // for the matrices that do not fit in shared memory
};

}  // namespace ortweld::cuda
