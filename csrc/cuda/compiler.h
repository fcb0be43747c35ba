#pragma once

#include <string>

#include "cuda/runtime.h"

namespace ortweld::cuda {

// Machine code for a GPU of this compute capability, as in 90 for 9.0. For one that NVRTC does not
// know it is PTX, which the driver finishes.
std::string code_for(const std::string& source, int capability);

// Compiles rendered source for the current device with NVRTC, unless it is in memory or on disk.
// The result stays loaded for the life of the process.
cudaLibrary_t compile_source(const std::string& source);

}  // namespace ortweld::cuda
