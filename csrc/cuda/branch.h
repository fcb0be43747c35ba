// Chooses between two sides on the device, with an IF/ELSE node in a CUDA graph.
#pragma once

#include <mutex>

#include "core/bounded_cache.h"
#include "cuda/index_check.h"

namespace ortweld::cuda {

bool has_conditional_nodes();

// Held while this library records, and while it does what CUDA forbids during any recording.
std::recursive_mutex& recording_mutex();

class Brancher {
 public:
  // False if the host has to run the job: it is not worth recording yet, or an index was bad.
  bool run(Context& context, const BranchJob& job);

 private:
  // Enough for several shapes on several threads.
  static constexpr size_t kMaxRecordings = 64;
  static constexpr int64_t kRunsBeforeRecording = 16;

  struct Recording {
    RecordedChecks checks;
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph;
  };

  std::unique_ptr<Recording> make_recording(Context& context, const BranchJob& job);
  void capture_node(Context& context, const BranchJob& job, cudaStream_t capturing);

  std::mutex mutex_;
  BoundedCache<Recording> recordings_{kMaxRecordings, kRunsBeforeRecording};
  OwnedStream outer_stream_, side_stream_;
};

}  // namespace ortweld::cuda
