// Turns a selection into CUDA source, in the frame of cuda/selection_prelude.cuh.
#pragma once

#include <string>

#include "core/selection.h"
#include "cuda/selection_abi.h"

namespace ortweld::cuda {

// The first kernel finds each run's best, or counts its true pairs. The second merges the runs, or
// writes the pairs.
inline constexpr const char* kSelectionKernels[] = {"select_first", "select_second"};

std::string render(const Selection& selection, SelectionTile tile);

}  // namespace ortweld::cuda
