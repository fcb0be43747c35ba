// Chooses between two sides on the device, with an IF/ELSE node in a CUDA graph.
#pragma once

#include <list>
#include <mutex>

#include "cuda/runtime.h"

namespace ortweld::cuda {

bool has_conditional_nodes();

class Brancher {
 public:
  void run(Context& context, const BranchJob& job);

 private:
  struct Recording {
    std::vector<int64_t> signature;
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph;
  };

  cudaGraphExec_t recording(Context& context, const BranchJob& job);
  void capture_node(Context& context, const BranchJob& job, cudaStream_t capturing);

  std::mutex mutex_;
  std::list<Recording> recordings_;  // the most recently used first
  OwnedStream outer_stream_, side_stream_;
};

}  // namespace ortweld::cuda
