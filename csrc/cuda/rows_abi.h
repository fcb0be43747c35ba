// What the host and a rendered stage agree on. NVRTC reads this file too.
#pragma once

#include "core/segments.h"
#include "cuda/findings.h"

namespace ortweld::cuda {

inline constexpr int kWarpLog = 5, kWarp = 1 << kWarpLog;

// A block keeps its place until its longest row is done, so blocks that follow a plan are small.
inline constexpr int kTeamBlockThreads = 64, kInOrderBlockThreads = 256;

// The room for one pack of a chunk's totals.
inline constexpr int kTotalBytes = 32;

// Hub rows would hold up the grid, so the sorted positions are also cut into equal chunks. A first
// launch sums each chunk that lies within one row; owners then add those sums in their place.
struct Chunks {
  int32_t length, count;
  void* sums;
  int32_t* hubs;  // for each chunk, the row that it is the first whole chunk of, or -1
};

// In the kernel's arguments, the stage's indices, sources and targets follow, at least one of each.
struct StageHeader {
  int64_t count;
  Reporter report;
  int32_t positions_per_warp;  // without a plan

  int32_t rows;
  Plan plan;
  Chunks chunks;
  int32_t team_log;
  uint32_t hub_blocks;
};

}  // namespace ortweld::cuda
