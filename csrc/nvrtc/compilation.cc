#include "nvrtc/compilation.h"

#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "core/error.h"
#include "nvrtc/disk_cache.h"
#include "nvrtc/nvrtc.h"

namespace ortweld::cuda {

class Compilation {
 public:
  const std::string source;
  const Architecture architecture;
  int reserve;  // that it is held back in, under the pool's mutex
  // The environment is read by the thread that loads the model, since another could race setenv.
  const DiskCache cache = DiskCache::from_environment();

  // The pool's mutex guards these.
  bool is_pending = false;  // queued or running
  bool is_awaited = false;
  std::optional<std::string> code;
  std::exception_ptr error;
};

namespace {

// Each thread takes up to 200 MB, and more of them would only wait for NVRTC's parser.
constexpr int kMaxThreads = 16;
// NVRTC recurses deeply, and can enlarge only the main thread's stack.
constexpr size_t kStackBytes = 64 << 20;

int thread_limit() {
  cpu_set_t processors;
  if (sched_getaffinity(0, sizeof(processors), &processors) != 0) return kMaxThreads;
  return std::min(CPU_COUNT(&processors), kMaxThreads);
}

// Its threads end when the queue is empty, and they call nothing of CUDA but NVRTC.
class CompilerPool {
 public:
  // It is never destroyed, because its threads may outlast this library's static objects.
  static CompilerPool& instance() {
    static CompilerPool& pool = *new CompilerPool;
    return pool;
  }

  std::shared_ptr<Compilation> start(std::string source, Architecture architecture, int reserve) {
    const Lock lock = enter();
    std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Compilation>& known = known_[{architecture, source}];
    std::shared_ptr<Compilation> job = known.lock();
    if (job && job->reserve == 0) return job;
    if (!job) job.reset(new Compilation{std::move(source), architecture, reserve});
    if (reserve == 0) begin(job);
    known = job;
    return job;
  }

  const std::string& wait(const std::shared_ptr<Compilation>& job) {
    Lock lock = enter();
    job->is_awaited = true;
    if (job->reserve != 0) begin_reserve(job->reserve);
    while (!job->code) {
      if (job->error) std::rethrow_exception(std::exchange(job->error, nullptr));
      require(!is_exiting_, "cannot compile a program while the process exits");
      if (!job->is_pending) enqueue(job);
      // If the system has refused every thread, this one does the work.
      const bool has_worked = threads_ == 0 && compile_next(lock);
      if (!has_worked) changed_.wait(lock);
    }
    return *job->code;
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  // A child has none of the threads, and any lock that they held stays locked there.
  bool is_forked() const { return getpid() != process_; }

  Lock enter() {
    require(!is_forked(), "CUDA cannot be used after a fork from a process that has used it");
    return Lock(mutex_);
  }

  void begin(const std::shared_ptr<Compilation>& job) {
    job->reserve = 0;
    job->code = job->cache.read(cache_key(job->source, job->architecture));
    if (!job->code) enqueue(job);
  }

  void begin_reserve(int reserve) {
    for (const auto& [key, known] : known_) {
      if (const auto job = known.lock(); job && job->reserve == reserve) begin(job);
    }
  }

  void enqueue(const std::shared_ptr<Compilation>& job) {
    if (!guards_exit_) guard_exit(job->architecture);
    queue_.push_back(job);
    job->is_pending = true;
    if (threads_ < thread_limit()) start_thread();
  }

  // NVRTC's static objects must outlast the threads that use them. Handlers run in reverse order,
  // and NVRTC makes the last of those objects in its first compilation.
  void guard_exit(Architecture architecture) {
    run_nvrtc("__global__ void nothing() {}", architecture);
    guards_exit_ = std::atexit([] { instance().stop(); }) == 0;
  }

  void stop() {
    if (is_forked()) return;
    Lock lock(mutex_);
    is_exiting_ = true;
    queue_.clear();
    changed_.notify_all();
    changed_.wait(lock, [&] { return running_ == 0; });
  }

  void start_thread() {
    const auto body = [](void*) -> void* {
      instance().work();
      return nullptr;
    };
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kStackBytes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_t thread;
    if (pthread_create(&thread, &attributes, body, nullptr) == 0) ++threads_;
    pthread_attr_destroy(&attributes);
  }

  void work() {
    Lock lock(mutex_);
    while (compile_next(lock)) {
    }
    if (--threads_ > 0) return;
    lock.unlock();
#ifdef __GLIBC__
    // The allocator would keep tens of megabytes for each thread that has compiled.
    malloc_trim(0);
#endif
  }

  // What a run waits for comes first. Then the longest source does, since it will finish last.
  std::shared_ptr<Compilation> take_next() {
    const auto priority = [](const std::weak_ptr<Compilation>& queued) {
      const std::shared_ptr<Compilation> job = queued.lock();
      return job ? std::pair(job->is_awaited, job->source.size()) : std::pair(false, size_t(0));
    };
    std::shared_ptr<Compilation> job;
    while (!job && !queue_.empty()) {
      const auto next = std::ranges::max_element(queue_, {}, priority);
      job = next->lock();
      queue_.erase(next);
    }
    return job;
  }

  // False if there is nothing to compile.
  bool compile_next(Lock& lock) {
    const std::shared_ptr<Compilation> job = is_exiting_ ? nullptr : take_next();
    if (!job) return false;
    ++running_;
    lock.unlock();

    std::optional<std::string> code;
    std::exception_ptr error;
    try {
      code = run_nvrtc(job->source, job->architecture);
      job->cache.write(cache_key(job->source, job->architecture), *code);
    } catch (const std::exception&) {
      error = std::current_exception();
    }

    lock.lock();
    --running_;
    job->is_pending = false;
    job->code = std::move(code);
    job->error = error;
    changed_.notify_all();
    return true;
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<Architecture, std::string>, std::weak_ptr<Compilation>> known_;
  std::vector<std::weak_ptr<Compilation>> queue_;
  int threads_ = 0;
  int running_ = 0;  // compilations
  bool guards_exit_ = false;
  bool is_exiting_ = false;
};

}  // namespace

std::shared_ptr<Compilation> start_compiling(std::string source, int capability, int reserve) {
  const Architecture architecture = architecture_for(capability);
  return CompilerPool::instance().start(std::move(source), architecture, reserve);
}

const std::string& wait_for_code(const std::shared_ptr<Compilation>& compilation) {
  return CompilerPool::instance().wait(compilation);
}

}  // namespace ortweld::cuda
