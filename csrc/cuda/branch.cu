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

constexpr int kOldestDriverWithIfElse = 12080;

thread_local int side_depth = 0;

__global__ void set_condition(cudaGraphConditionalHandle handle, const Bool* predicate) {
  cudaGraphSetConditional(handle, *predicate != 0);
}

// Where a capture stands: the next node will follow these.
struct Frontier {
  cudaGraph_t graph = nullptr;
  std::vector<cudaGraphNode_t> nodes;
  std::vector<cudaGraphEdgeData> edges;
};

Frontier frontier_of(cudaStream_t stream) {
  Frontier frontier;
  cudaStreamCaptureStatus status;
  const cudaGraphNode_t* nodes;
  const cudaGraphEdgeData* edges;
  size_t count;
  check(
      cudaStreamGetCaptureInfo(stream, &status, nullptr, &frontier.graph, &nodes, &edges, &count));
  if (status != cudaStreamCaptureStatusActive) check(cudaErrorStreamCaptureInvalidated);
  frontier.nodes.assign(nodes, nodes + count);
  frontier.edges.resize(count);
  if (edges != nullptr) frontier.edges.assign(edges, edges + count);
  return frontier;
}

void begin_capture(cudaStream_t stream, const Frontier& frontier) {
  const size_t count = frontier.nodes.size();
  check(cudaStreamBeginCaptureToGraph(stream, frontier.graph, frontier.nodes.data(),
                                      frontier.edges.data(), count, cudaStreamCaptureModeRelaxed));
}

void end_capture(cudaStream_t stream) {
  cudaGraph_t graph;
  check(cudaStreamEndCapture(stream, &graph));
}

void capture_side(cudaStream_t stream, cudaGraph_t body, const std::function<void()>& issue) {
  begin_capture(stream, {body, {}, {}});
  ++side_depth;
  run_then(issue, [&] {
    --side_depth;
    end_capture(stream);
  });
}

void issue_condition(cudaStream_t stream, cudaGraphConditionalHandle handle, const Bool* flag) {
  set_condition<<<1, 1, 0, stream>>>(handle, flag);
  check(cudaGetLastError());
}

// Adds a node that starts from the flag's value. Its bodies are still empty.
cudaConditionalNodeParams add_conditional(cudaStream_t stream, cudaGraphConditionalNodeType type,
                                          const Bool* flag) {
  int driver = 0;
  check(cudaDriverGetVersion(&driver));
  require(driver >= kOldestDriverWithIfElse,
          "a CUDA graph cannot hold an If or a loop without a driver for CUDA 12.8");

  cudaGraphNodeParams parameters{};
  parameters.type = cudaGraphNodeTypeConditional;
  cudaConditionalNodeParams& conditional = parameters.conditional;
  conditional.type = type;
  conditional.size = type == cudaGraphCondTypeIf ? 2 : 1;
  check(cudaGraphConditionalHandleCreate(&conditional.handle, frontier_of(stream).graph));
  issue_condition(stream, conditional.handle, flag);

  const Frontier frontier = frontier_of(stream);
  cudaGraphNode_t node;
  check(cudaGraphAddNode(&node, frontier.graph, frontier.nodes.data(), frontier.edges.data(),
                         frontier.nodes.size(), &parameters));
  check(cudaStreamUpdateCaptureDependencies(stream, &node, nullptr, 1,
                                            cudaStreamSetCaptureDependencies));
  return conditional;
}

}  // namespace

void capture_branch(Context& context, Context& sides, const BranchJob& job) {
  const auto node = add_conditional(stream_of(context), cudaGraphCondTypeIf, job.predicate);
  outside_capture(stream_of(context), [&] {
    capture_side(stream_of(sides), node.phGraph_out[0], [&] { job.run_side(sides, true); });
    capture_side(stream_of(sides), node.phGraph_out[1], [&] { job.run_side(sides, false); });
  });
}

void capture_while(Context& context, Context& inner, const Bool* flag,
                   const std::function<void()>& body) {
  const auto node = add_conditional(stream_of(context), cudaGraphCondTypeWhile, flag);
  outside_capture(stream_of(context), [&] {
    capture_side(stream_of(inner), node.phGraph_out[0], [&] {
      body();
      issue_condition(stream_of(inner), node.handle, flag);
    });
  });
}

bool is_capturing_side() { return side_depth > 0; }

void outside_capture(cudaStream_t stream, const std::function<void()>& action) {
  const Frontier frontier = frontier_of(stream);
  end_capture(stream);
  try {
    action();
  } catch (...) {
    // CUDA destroys a node's body whose capture was spoiled, and crashes at any later use of the
    // graph around it. So that graph is not even freed.
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
    throw;
  }
  begin_capture(stream, frontier);
}

}  // namespace ortweld::cuda
