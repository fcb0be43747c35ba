// A node starts its compilations when it loads, and the first run that needs a kernel loads it.
#pragma once

#include <mutex>
#include <vector>

#include "cuda/runtime.h"
#include "nvrtc/compilation.h"

namespace ortweld::cuda {

// Only a run can tell whether it is large enough for a plan, whether it may use TF32, and whether
// it fills a large tile. The first kernel that finds so starts the sources of that kind for all
// others.
enum Reserve { kForPlans = 1, kForExactProducts = 2, kForSmallTiles = 4 };

// Of the current GPU, as in 90 for 9.0.
int current_capability();

// Waits for the code, and loads it unless it is loaded. It stays so for the life of the process,
// since nothing tells a node when the last CUDA graph that holds one of its kernels is gone.
cudaLibrary_t load_library(const std::shared_ptr<Compilation>& compilation);

// What one node has started, and may not have loaded yet.
class Backlog {
 public:
  void add(const std::shared_ptr<Compilation>& compilation);
  void load_all();

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Compilation>> compilations_;
};

}  // namespace ortweld::cuda
