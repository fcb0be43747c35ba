// Sources compile side by side, on threads of their own, while the rest of a model loads.
#pragma once

#include <memory>
#include <string>

namespace ortweld::cuda {

class Compilation;

// Takes the code from memory or from disk, or else queues the source. Equal sources share one
// compilation, and one that has lost its last owner is not begun. Fails at once if NVRTC is missing
// or has no code for a GPU of this compute capability.
//
// A source that only some runs need names a `reserve` other than 0. All sources of a reserve start
// when one of them is first waited for.
std::shared_ptr<Compilation> start_compiling(std::string source, int capability, int reserve = 0);

// The code, which lasts as long as the compilation. After a failure, the next wait tries again.
const std::string& wait_for_code(const std::shared_ptr<Compilation>& compilation);

}  // namespace ortweld::cuda
