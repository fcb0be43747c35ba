// Branches and repeats on the device, with an IF/ELSE or a WHILE node in the CUDA graph that ONNX
// Runtime is capturing.
//
// While any stream is captured, no thread of the process may wait for the whole device, and loading
// a model does. So this library captures only during a capture that the user asked for.
#pragma once

#include "cuda/runtime.h"

namespace ortweld::cuda {

// Sends a node's work to another stream.
class StreamContext : public Context {
 public:
  StreamContext(Context& run, cudaStream_t stream) : run_(run), stream_(stream) {}

  // ONNX Runtime ties scratch memory to the node's own stream.
  void* scratch(int64_t) override { fail("a branch cannot allocate"); }
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) override {
    run_.parallel_for(count, task);
  }
  void* cuda_stream() override { return stream_; }
  bool allows_tf32() override { return run_.allows_tf32(); }

 private:
  Context& run_;
  cudaStream_t stream_;
};

// Adds the node to the capture of the context's stream. Its sides are captured on that of `sides`,
// which may be the same.
void capture_branch(Context& context, Context& sides, const BranchJob& job);

// Likewise, a node that repeats what `body` issues on the stream of `inner` while the flag is set.
void capture_while(Context& context, Context& inner, const Bool* flag,
                   const std::function<void()>& body);

// Whether this thread is capturing the body of either node.
bool is_capturing_side();

// Suspends the stream's capture during `action`, which may then run work and load models. If it
// throws, the stream captures into a new graph.
void outside_capture(cudaStream_t stream, const std::function<void()>& action);

}  // namespace ortweld::cuda
