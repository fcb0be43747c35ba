#include "cuda/index_check.h"

#include <chrono>
#include <mutex>

#include "cuda/kernels.h"

namespace ortweld::cuda {
namespace {

// Pinning memory takes far longer than a small scatter, so slots are reused.
class Pool {
 public:
  Findings* take() {
    const std::lock_guard lock(mutex_);
    if (free_.empty()) {
      constexpr int kSlots = 64;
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

thread_local int suspensions = 0;

}  // namespace

// A kernel writes to pinned memory sooner than a copy engine does, and polling sees that sooner
// than a wait for the stream ends. A longer wait is left to CUDA, which may sleep and reports
// errors.
bool read_flag(cudaStream_t stream, const Bool* flag) {
  constexpr std::chrono::microseconds kLongestPoll(100);
  const auto give_back = [](Findings* slot) { pool().give_back(slot); };
  const std::unique_ptr<Findings, decltype(give_back)> slot(pool().take());
  post_flag(stream, flag, &slot->flag);
  const volatile Posted& posted = slot->flag;
  const auto deadline = std::chrono::steady_clock::now() + kLongestPoll;
  while (posted == Posted::nothing) {
    if (std::chrono::steady_clock::now() > deadline) check(cudaStreamSynchronize(stream));
  }
  return posted == Posted::yes;
}

IndexCheck::Suspension::Suspension() { ++suspensions; }
IndexCheck::Suspension::~Suspension() { --suspensions; }

IndexCheck::IndexCheck(cudaStream_t stream, bool wanted, bool skips_padding)
    : stream_(stream), skips_padding_(skips_padding) {
  if (wanted && suspensions == 0 && !is_capturing(stream)) findings_ = pool().take();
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
