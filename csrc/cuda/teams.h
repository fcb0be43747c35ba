// How kernels that follow a plan divide its rows and positions.
#pragma once

#include <bit>

#include "cuda/rows_abi.h"
#include "cuda/runtime.h"

namespace ortweld::cuda {

// `bytes` is the size of one chunk's sums.
inline Chunks make_chunks(Context& context, int32_t count, int64_t bytes) {
  // A bounded number of chunks keeps their sums' memory independent of the number of positions.
  constexpr int64_t kMaxChunks = 16384, kMinChunk = 64, kMaxWithoutChunks = 512;
  if (count <= kMaxWithoutChunks) return {count + 1, 0, nullptr, nullptr};
  const int32_t length = int32_t(greater(kMinChunk, ceil_div(count, kMaxChunks))),
                chunks = count / length;
  return {length, chunks, context.scratch(chunks * bytes), context.scratch_array<int32_t>(chunks)};
}

// The logarithm of a team's size. Short rows would leave most lines of a large team idle.
inline int team_log(int line_log, int64_t count, int64_t rows) {
  return greater(line_log, count > 32 * rows ? kWarpLog : 3);
}

}  // namespace ortweld::cuda
