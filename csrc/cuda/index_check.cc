#include "cuda/index_check.h"

#include <mutex>
#include <utility>

namespace ortweld::cuda {
namespace {

// Pinning memory takes far longer than a small scatter, so slots are reused.
class Pool {
 public:
  Findings* take() {
    const std::lock_guard lock(mutex_);
    if (free_.empty()) {
      constexpr int kSlots = 64;
      const RelaxedCapture relaxed;
      Findings* slots;
      check(cudaHostAlloc(&slots, kSlots * sizeof(Findings),
                          cudaHostAllocMapped | cudaHostAllocPortable));
      for (int k = 0; k < kSlots; ++k) free_.push_back(slots + k);
    }
    Findings* slot = free_.back();
    free_.pop_back();
    *slot = {};
    return slot;
  }

  void give_back(Findings* slot) {
    const std::lock_guard lock(mutex_);
    free_.push_back(slot);
  }

 private:
  std::mutex mutex_;
  std::vector<Findings*> free_;
};

Pool& pool() {
  static Pool& instance = *new Pool;
  return instance;
}

thread_local RecordedChecks* collecting = nullptr;

}  // namespace

RecordedChecks::~RecordedChecks() {
  if (findings_ != nullptr) pool().give_back(findings_);
}

void RecordedChecks::collect(const std::function<void()>& action) {
  struct Scope {
    RecordedChecks* outer;
    ~Scope() { collecting = outer; }
  } const scope{std::exchange(collecting, this)};
  action();
}

Findings* RecordedChecks::findings() {
  if (findings_ == nullptr) findings_ = pool().take();
  return findings_;
}

bool RecordedChecks::passed(cudaStream_t stream) {
  if (findings_ == nullptr) return true;
  check(cudaStreamSynchronize(stream));
  return std::exchange(*findings_, {}).bad.limit_plus_one == 0;
}

IndexCheck::IndexCheck(cudaStream_t stream, bool wanted) : stream_(stream) {
  if (!wanted) return;
  if (!is_capturing(stream)) {
    findings_ = pool().take();
  } else if (collecting != nullptr) {
    recorded_ = collecting->findings();
  }
}

IndexCheck::~IndexCheck() {
  if (findings_ == nullptr) return;
  if (!finished_) cudaStreamSynchronize(stream_);  // a kernel may still hold the slot
  pool().give_back(findings_);
}

void IndexCheck::mark_end() {
  if (findings_ == nullptr) return;
  end_ = make_event();
  check(cudaEventRecord(end_.get(), stream_));
}

void IndexCheck::finish() {
  if (findings_ == nullptr || finished_) return;
  check(end_ ? cudaEventSynchronize(end_.get()) : cudaStreamSynchronize(stream_));
  finished_ = true;
  const Findings::BadIndex bad = findings_->bad;
  if (bad.limit_plus_one != 0) fail_on_index(bad.value, bad.limit_plus_one - 1);
}

}  // namespace ortweld::cuda
