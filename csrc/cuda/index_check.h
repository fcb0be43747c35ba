// How kernels tell the host about indices: through a few bytes of pinned memory, with no copy.
#pragma once

#include "cuda/runtime.h"

namespace ortweld::cuda {

struct Findings {
  // Written in one piece, so that the two belong together when many threads report.
  struct alignas(16) BadIndex {
    int64_t value, limit_plus_one;
  } bad;
  int unsorted;
};

// What kernels are given. Without findings it does nothing.
struct Reporter {
  Findings* findings;

  ORTWELD_INLINE void operator()(int64_t index, int64_t limit) const {
    if (findings != nullptr) findings->bad = {index, limit + 1};
  }
};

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
