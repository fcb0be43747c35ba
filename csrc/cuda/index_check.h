// How kernels tell the host about indices: through a few bytes of pinned memory, with no copy.
#pragma once

#include "cuda/findings.h"
#include "cuda/runtime.h"

namespace ortweld::cuda {

// The checks in one of this library's own recordings, which the host reads after each launch.
class RecordedChecks {
 public:
  RecordedChecks() = default;
  RecordedChecks(const RecordedChecks&) = delete;
  ~RecordedChecks();

  // Takes in the checks that this thread records during `action`.
  void collect(const std::function<void()>& action);
  Findings* findings();

  // Waits for the stream, if there are any.
  bool passed(cudaStream_t stream);

 private:
  Findings* findings_ = nullptr;
};

class IndexCheck {
 public:
  // Inactive if not wanted, or while ORT captures a graph, whose replays the host does not see.
  IndexCheck(cudaStream_t stream, bool wanted);
  IndexCheck(const IndexCheck&) = delete;
  ~IndexCheck();

  Reporter reporter() const { return {findings_ != nullptr ? findings_ : recorded_}; }

  // Says that no later kernel reports, so that finish need not wait for those.
  void mark_end();

  // Waits for the reporting kernels, and throws if an index was out of range.
  void finish();

  bool known_sorted() const { return finished_ && !findings_->unsorted; }

 private:
  cudaStream_t stream_;
  Findings *findings_ = nullptr, *recorded_ = nullptr;
  OwnedEvent end_;
  bool finished_ = false;
};

}  // namespace ortweld::cuda
