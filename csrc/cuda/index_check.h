// How kernels tell the host about indices and conditions: through a few bytes of pinned memory,
// with no copy.
#pragma once

#include "cuda/findings.h"
#include "cuda/runtime.h"

namespace ortweld::cuda {

// Waits for the stream's work so far, and gives the flag's value.
bool read_flag(cudaStream_t stream, const Bool* flag);

class IndexCheck {
 public:
  // Turns this thread's checks off, for a run on made-up data.
  struct Suspension {
    Suspension();
    Suspension(const Suspension&) = delete;
    ~Suspension();
  };

  // Inactive if not wanted, or while ORT captures a graph, whose replays the host does not see.
  IndexCheck(cudaStream_t stream, bool wanted, bool skips_padding = false);
  IndexCheck(const IndexCheck&) = delete;
  ~IndexCheck();

  Reporter reporter() const { return {findings_, skips_padding_}; }

  // Says that no later kernel reports, so that finish need not wait for those.
  void mark_end();

  // Waits for the reporting kernels, and throws if an index was out of range.
  void finish();

  bool known_sorted() const { return finished_ && !findings_->unsorted; }

 private:
  cudaStream_t stream_;
  bool skips_padding_;
  Findings* findings_ = nullptr;
  OwnedEvent end_;
  bool finished_ = false;
};

}  // namespace ortweld::cuda
