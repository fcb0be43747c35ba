// The memory of a scan's iterations, which does not grow with their number.
#pragma once

#include "core/device.h"

namespace ortweld {

// Scratch memory that later iterations use again.
class ReusedMemory {
 public:
  char* take(Context& context, int64_t bytes) {
    if (bytes > capacity_) {
      capacity_ = greater(bytes, 2 * capacity_);
      data_ = context.scratch_array<char>(capacity_);
    }
    return data_;
  }

  bool holds(const void* data) const { return data == data_; }

 private:
  char* data_ = nullptr;
  int64_t capacity_ = -1;
};

// Hands each iteration the scratch memory of the one before.
class IterationContext final : public Context {
 public:
  explicit IterationContext(Context& outer) : outer_(outer) {}

  void rewind() { taken_ = 0; }
  void* scratch(int64_t bytes) override {
    if (taken_ == memory_.size()) memory_.emplace_back();
    return memory_[taken_++].take(outer_, bytes);
  }
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) override {
    outer_.parallel_for(count, task);
  }
  void* cuda_stream() override { return outer_.cuda_stream(); }
  bool allows_tf32() override { return outer_.allows_tf32(); }

 private:
  Context& outer_;
  std::vector<ReusedMemory> memory_;
  size_t taken_ = 0;
};

// Where a tensor lies in the next iteration, and how it moves on.
struct Cursor {
  char* data = nullptr;
  Motion motion = {};

  // For rows that lie so many bytes apart.
  static Cursor along(void* rows, int64_t count, int64_t bytes, bool is_reversed) {
    char* first = static_cast<char*>(rows);
    return is_reversed ? Cursor{first + (count - 1) * bytes, {-bytes}} : Cursor{first, {bytes}};
  }
};

}  // namespace ortweld
