// Turns a stage of a row program into CUDA source, under the same rules as render/program.h.
#pragma once

#include <string>

#include "core/stage.h"

namespace ortweld::cuda {

// What the addresses of all of a run's tensors are multiples of.
enum class Alignment { elements, packs };

inline constexpr const char *kInOrderKernel = "rows_in_order", *kChunksKernel = "rows_of_chunks",
                            *kRowsKernel = "rows_by_plan";

// A stage with a plan has the last two kernels, and any other the first. They take a StageHeader.
struct RenderedStage {
  std::string source;
  int lanes;   // that share a position
  int unroll;  // positions that a lane has in hand at a time
  int totals;  // packs that a lane accumulates
};

RenderedStage render(const Stage& stage, Alignment alignment);

}  // namespace ortweld::cuda
