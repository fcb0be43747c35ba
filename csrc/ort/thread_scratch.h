// Small scratch memory on the CPU, which a thread hands from each node to the next. It stays in the
// cache, and costs none of the locks and searches of ONNX Runtime's arena.
#pragma once

#include <memory>

#include "core/dtype.h"

namespace ortweld {

// What it hands out lasts until it is destroyed. Those of one thread nest, as their nodes do.
class ThreadScratch {
 public:
  ThreadScratch() = default;
  ThreadScratch(const ThreadScratch&) = delete;
  ~ThreadScratch() {
    if (taken_ > 0) stack().used -= taken_;
  }

  // Null if there is no room.
  void* take(int64_t bytes) {
    Stack& own = stack();
    if (bytes < 0 || bytes > (kLines - own.used) * int64_t(sizeof(Line))) return nullptr;
    if (!own.lines) own.lines.reset(new Line[kLines]);
    const int64_t count = ceil_div(bytes, int64_t(sizeof(Line)));
    Line* first = &own.lines[own.used];
    own.used += count;
    taken_ += count;
    return first;
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  // Neighbouring buffers would hide each other's overruns.
  static constexpr int64_t kLines = 0;
#else
  static constexpr int64_t kLines = 2048;
#endif

  struct alignas(64) Line {
    char bytes[64];
  };
  struct Stack {
    std::unique_ptr<Line[]> lines;
    int64_t used = 0;
  };

  static Stack& stack() {
    thread_local Stack stack;
    return stack;
  }

  int64_t taken_ = 0;
};

}  // namespace ortweld
