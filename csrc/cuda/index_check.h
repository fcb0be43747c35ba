// How kernels tell the host about indices: through a few bytes of pinned memory, with no copy.
#pragma once

#include "cuda/findings.h"
#include "cuda/runtime.h"

namespace ortweld::cuda {

class IndexCheck {
 public:
  // Inactive if not wanted, or during graph capture, when the host may not wait.
  IndexCheck(cudaStream_t stream, bool wanted);
  IndexCheck(const IndexCheck&) = delete;
  ~IndexCheck();

  Reporter reporter() const { return {findings_}; }

  // Says that no later kernel reports, so that finish need not wait for those.
  void mark_end();

  // Waits for the reporting kernels, and throws if an index was out of range.
  void finish();

  bool known_sorted() const { return finished_ && !findings_->unsorted; }

 private:
  cudaStream_t stream_;
  Findings* findings_ = nullptr;
  Owned<cudaEvent_t, cudaEventDestroy> end_;
  bool finished_ = false;
};

}  // namespace ortweld::cuda
