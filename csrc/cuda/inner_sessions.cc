#include "cuda/inner_sessions.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <utility>

#include "cuda/branch.h"
#include "cuda/index_check.h"

namespace ortweld::cuda {
namespace {

constexpr size_t kBlasWorkspaceBytes = 8 << 20;
// ORT frees the pinned memory behind some kernels' arguments only in a run that waits.
constexpr int64_t kRunsBetweenWaits = 64;

// Those of the session that this thread is opening.
thread_local const ProviderOptions* opening_options = nullptr;
thread_local int rehearsals = 0;

// Without a workspace, cuBLAS records allocations, which a conditional node's body cannot hold.
void give_workspace(void* handle, void* workspace) {
  // The handle is from the cuBLAS that the provider was linked with. A process may hold two.
  static const auto set_workspace = [] {
    std::string path;
    const auto find = [](dl_phdr_info* object, size_t, void* found) -> int {
      const std::string& name = *static_cast<std::string*>(found) = object->dlpi_name;
      return name.ends_with("libonnxruntime_providers_cuda.so");
    };
    void* provider =
        dl_iterate_phdr(find, &path) ? dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD) : nullptr;
    void* function = provider ? dlsym(provider, "cublasSetWorkspace_v2") : nullptr;
    return reinterpret_cast<int (*)(void*, void*, size_t)>(function);
  }();
  if (set_workspace != nullptr) set_workspace(handle, workspace, kBlasWorkspaceBytes);
}

void wait_for(void* stream) { cudaStreamSynchronize(static_cast<cudaStream_t>(stream)); }

cudaMemoryType memory_type(const void* pointer) {
  cudaPointerAttributes attributes;
  check(cudaPointerGetAttributes(&attributes, pointer));
  return attributes.type;
}

// Throws unless a conditional node can replay it. Says whether it reads the host's pinned memory.
bool inspect(cudaGraph_t graph, std::span<const Tensor> outputs) {
  size_t count;
  check(cudaGraphGetNodes(graph, nullptr, &count));
  std::vector<cudaGraphNode_t> nodes(count);
  if (count > 0) check(cudaGraphGetNodes(graph, nodes.data(), &count));
  bool reads_host = false;
  for (cudaGraphNode_t node : nodes) {
    cudaGraphNodeType type;
    // Some releases of CUDA do not know the type of a conditional node.
    if (cudaGraphNodeGetType(node, &type) != cudaSuccess) {
      cudaGetLastError();
    } else if (type == cudaGraphNodeTypeGraph) {
      cudaGraph_t child;
      check(cudaGraphChildGraphNodeGetGraph(node, &child));
      reads_host |= inspect(child, outputs);
    } else if (type == cudaGraphNodeTypeMemcpy) {
      cudaMemcpy3DParms copy;
      check(cudaGraphMemcpyNodeGetParams(node, &copy));
      require(memory_type(copy.dstPtr.ptr) == cudaMemoryTypeDevice, "a node copies to the host");
      const cudaMemoryType source = memory_type(copy.srcPtr.ptr);
      if (source == cudaMemoryTypeDevice) continue;
      const bool is_result = std::ranges::count(outputs, copy.dstPtr.ptr, &Tensor::data) != 0;
      require(source == cudaMemoryTypeHost && !is_result, "a node copies from the host");
      reads_host = true;
    } else {
      require(type == cudaGraphNodeTypeKernel || type == cudaGraphNodeTypeMemset ||
                  type == cudaGraphNodeTypeEmpty || type == cudaGraphNodeTypeConditional,
              "a node allocates memory or calls the host");
    }
  }
  return reads_host;
}

// A side that is not taken must never see the caller's data, on which it might fail.
std::vector<Tensor> with_zeros(Context& context, const NestedModel& model,
                               std::span<const Tensor> inputs,
                               const std::vector<bool>& is_constant) {
  std::vector<Tensor> result(inputs.begin(), inputs.end());
  int64_t bytes = 0;
  for (int k : model.inputs) bytes = greater(bytes, is_constant[k] ? 0 : inputs[k].bytes());
  void* zeros = context.scratch(bytes);
  if (bytes > 0) check(cudaMemsetAsync(zeros, 0, bytes, stream_of(context)));
  for (int k : model.inputs) {
    if (!is_constant[k]) result[k].data = zeros;
  }
  return result;
}

class OwnStreamContext final : public StreamContext {
 public:
  OwnStreamContext(Context& node, InnerSessions& sessions)
      : StreamContext(node, sessions.stream()), node_(node), sessions_(sessions) {}

  // Work on the node's stream may still use the memory.
  void* scratch(int64_t bytes) override {
    void* memory = node_.scratch(bytes);
    sessions_.follow(node_);
    return memory;
  }

 private:
  Context& node_;
  InnerSessions& sessions_;
};

}  // namespace

ShapeKey shape_key(std::span<const Tensor> inputs) {
  ShapeKey key;
  for (const Tensor& input : inputs) {
    key.push_back(input.shape.rank());
    key.insert(key.end(), input.shape.begin(), input.shape.end());
  }
  return key;
}

bool InnerSessions::Body::count_run() { return ++runs % kRunsBetweenWaits == 0; }

std::shared_ptr<InnerSessions> InnerSessions::of(const std::shared_ptr<const Runtime>& runtime) {
  static std::mutex mutex;
  static auto& known = *new std::map<const void*, std::weak_ptr<InnerSessions>>;
  const std::lock_guard lock(mutex);
  std::erase_if(known, [](const auto& each) { return each.second.expired(); });
  std::shared_ptr<InnerSessions> sessions = known[runtime->owner()].lock();
  if (!sessions) known[runtime->owner()] = sessions = std::make_shared<InnerSessions>(runtime);
  return sessions;
}

ProviderOptions InnerSessions::expected_options() {
  return opening_options != nullptr ? *opening_options : ProviderOptions();
}

bool InnerSessions::is_rehearsing() { return rehearsals > 0; }

std::shared_ptr<InnerSessions::Body> InnerSessions::shared(const Key& key,
                                                           const std::function<void(Body&)>& fill) {
  std::erase_if(bodies_, [](const auto& each) { return each.second.expired(); });
  std::shared_ptr<Body> body = bodies_[key].lock();
  if (!body) {
    body = std::make_shared<Body>();
    body->owner = shared_from_this();
    fill(*body);
    bodies_[key] = body;
  }
  return body;
}

GpuSettings InnerSessions::settings_for(const ProviderOptions& options) const {
  GpuSettings settings;
  settings.stream = stream_.get();
  settings.options = options;
  settings.wait = wait_for;
  return settings;
}

std::unique_ptr<Session> InnerSessions::open(const NestedModel& model,
                                             const GpuSettings& settings) const {
  const ProviderOptions* outer = std::exchange(opening_options, &settings.options);
  std::unique_ptr<Session> session;
  run_then([&] { session = runtime_->open(model, &settings); }, [&] { opening_options = outer; });
  return session;
}

std::shared_ptr<InnerSessions::Body> InnerSessions::general(const NestedModel& model,
                                                            ProviderOptions options) {
  // With the default search, cuDNN captures a stream of its own at each new shape of a convolution.
  options.emplace("cudnn_conv_algo_search", "HEURISTIC");
  return shared({model.bytes, options, {}},
                [&](Body& body) { body.session = open(model, settings_for(options)); });
}

std::shared_ptr<InnerSessions::Body> InnerSessions::recordable(
    Context& context, const NestedModel& model, const ProviderOptions& options,
    std::span<const Tensor> inputs, const std::vector<bool>& is_constant) {
  if (!blas_workspace_) {
    void* memory;
    check(cudaMalloc(&memory, kBlasWorkspaceBytes));
    blas_workspace_.reset(memory);
  }
  GpuSettings settings = settings_for(options);
  settings.prepare_blas = [this](void* handle) { give_workspace(handle, blas_workspace_.get()); };
  settings.has_fixed_shapes = true;

  return shared({model.bytes, options, shape_key(inputs)}, [&](Body& body) {
    body.session = open(model, settings);
    // A first run settles its memory and cuDNN's choices, and shows the shapes of its results.
    const std::vector<Tensor> zeros = with_zeros(context, model, inputs, is_constant);
    std::vector<Tensor> outputs(model.sources.size());
    follow(context);
    const auto rehearse = [&](Context&) {
      const IndexCheck::Suspension unchecked;
      body.session->run(zeros, true, [&](size_t k, const Tensor& result) {
        body.shapes[k] = result.shape;
        outputs[k] = {context.scratch(result.bytes()), result.type, result.shape};
      });
    };
    ++rehearsals;
    run_then([&] { on_own_stream(context, rehearse); }, [] { --rehearsals; });
    const bool reads_host = try_recording(*body.session, zeros, outputs);
    if (!reads_host) return;
    // Kernels' arguments in pinned memory stay there, as no later run waits. A tensor would not.
    settings.refuses_copies = true;
    open(model, settings);
  });
}

// Into a graph of its own, since a failure spoils the graph that is being captured.
bool InnerSessions::try_recording(Session& session, std::span<const Tensor> inputs,
                                  std::span<const Tensor> outputs) {
  OwnedGraph graph;
  check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed));
  run_then([&] { session.run_into(inputs, outputs, false); },
           [&] {
             cudaGraph_t captured;
             check(cudaStreamEndCapture(stream_.get(), &captured));
             graph.reset(captured);
           });
  return inspect(graph.get(), outputs);
}

void InnerSessions::on_own_stream(Context& context, const std::function<void(Context&)>& work) {
  OwnStreamContext inner(context, *this);
  // Even after a failure, what was issued still reads the inputs.
  run_then([&] { work(inner); }, [&] { order(stream_.get(), stream_of(context)); });
}

void InnerSessions::order(cudaStream_t first, cudaStream_t second) {
  check(cudaEventRecord(fence_.get(), first));
  check(cudaStreamWaitEvent(second, fence_.get()));
}

}  // namespace ortweld::cuda
