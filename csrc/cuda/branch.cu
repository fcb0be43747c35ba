#include <cstdlib>

#include "cuda/branch.h"

namespace ortweld::cuda {
namespace {

// CUDA 13 gave the plain names to these forms, which take the edges' data.
#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaGraphAddNode cudaGraphAddNode_v2
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#endif

__global__ void set_condition(cudaGraphConditionalHandle handle, const Bool* predicate) {
  cudaGraphSetConditional(handle, *predicate != 0);
}

// Sends a side's work to the stream that records it.
class RecordingContext final : public Context {
 public:
  RecordingContext(Context& run, cudaStream_t stream) : run_(run), stream_(stream) {}
  void* scratch(int64_t) override { fail("a recorded branch cannot allocate"); }
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) override {
    run_.parallel_for(count, task);
  }
  void* cuda_stream() override { return stream_; }
  bool allows_tf32() override { return run_.allows_tf32(); }

 private:
  Context& run_;
  cudaStream_t stream_;
};

// Records into `graph` what `issue` sends to the stream, and leaves the stream usable if it throws.
template <class Issue>
void record(cudaStream_t stream, cudaGraph_t graph, Issue&& issue) {
  check(cudaStreamBeginCaptureToGraph(stream, graph, nullptr, nullptr, 0,
                                      cudaStreamCaptureModeRelaxed));
  try {
    issue();
  } catch (...) {
    cudaStreamEndCapture(stream, &graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph));
}

}  // namespace

// IF/ELSE nodes came with driver 12.8.
bool has_conditional_nodes() {
  static const bool available = [] {
    const char* setting = std::getenv("ORTWELD_CONDITIONAL_NODES");
    int version = 0;
    check(cudaDriverGetVersion(&version));
    return version >= 12080 && !(setting != nullptr && std::string_view(setting) == "0");
  }();
  return available;
}

std::recursive_mutex& recording_mutex() {
  static auto& mutex = *new std::recursive_mutex;
  return mutex;
}

bool Brancher::run(Context& context, const BranchJob& job) {
  const cudaStream_t stream = stream_of(context);
  const std::lock_guard lock(mutex_);
  if (is_capturing(stream)) {
    capture_node(context, job, stream);
    return true;
  }
  Recording* found = recordings_.find(job.signature, [&] { return make_recording(context, job); });
  if (found == nullptr) return false;
  check(cudaGraphLaunch(found->graph.get(), stream));
  return found->checks.passed(stream);
}

std::unique_ptr<Brancher::Recording> Brancher::make_recording(Context& context,
                                                              const BranchJob& job) {
  const std::lock_guard lock(recording_mutex());
  const RelaxedCapture relaxed;
  if (!outer_stream_) outer_stream_ = make_stream();
  cudaGraph_t graph;
  check(cudaGraphCreate(&graph, 0));
  const OwnedGraph owner(graph);
  auto recording = std::make_unique<Recording>();
  recording->checks.collect([&] {
    record(outer_stream_.get(), graph, [&] { capture_node(context, job, outer_stream_.get()); });
  });
  cudaGraphExec_t executable;
  check(cudaGraphInstantiate(&executable, graph));
  recording->graph.reset(executable);
  return recording;
}

void Brancher::capture_node(Context& context, const BranchJob& job, cudaStream_t capturing) {
  const RelaxedCapture relaxed;
  if (!side_stream_) side_stream_ = make_stream();
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
  check(cudaStreamGetCaptureInfo(capturing, &status, nullptr, &graph));
  cudaGraphNodeParams node_params{};
  node_params.type = cudaGraphNodeTypeConditional;
  cudaConditionalNodeParams& conditional = node_params.conditional;
  conditional.type = cudaGraphCondTypeIf;
  conditional.size = 2;
  check(cudaGraphConditionalHandleCreate(&conditional.handle, graph));
  set_condition<<<1, 1, 0, capturing>>>(conditional.handle, job.predicate);
  check(cudaGetLastError());

  const cudaGraphNode_t* predecessors;
  const cudaGraphEdgeData* edges;
  size_t count;
  check(
      cudaStreamGetCaptureInfo(capturing, &status, nullptr, &graph, &predecessors, &edges, &count));
  cudaGraphNode_t node;
  check(cudaGraphAddNode(&node, graph, predecessors, edges, count, &node_params));
  RecordingContext side(context, side_stream_.get());
  for (int k : {0, 1}) {
    record(side_stream_.get(), conditional.phGraph_out[k], [&] { job.run_side(side, k == 0); });
  }
  check(cudaStreamUpdateCaptureDependencies(capturing, &node, nullptr, 1,
                                            cudaStreamSetCaptureDependencies));
}

}  // namespace ortweld::cuda
