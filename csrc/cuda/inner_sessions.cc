#include "cuda/inner_sessions.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <utility>

#include "cuda/branch.h"

namespace ortweld::cuda {
namespace {

constexpr size_t kBlasWorkspaceBytes = 8 << 20;
// ORT frees the pinned memory behind some kernels' arguments only in a run that waits.
constexpr int64_t kRunsBetweenWaits = 64;

// That of the sessions which this thread is running. Those nested in them borrow it.
thread_local const std::shared_ptr<void>* current_workspace = nullptr;

// Without a workspace, cuBLAS records allocations, which a conditional node's body cannot hold.
void give_workspace(void* handle) {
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
  if (set_workspace != nullptr && current_workspace != nullptr) {
    set_workspace(handle, current_workspace->get(), kBlasWorkspaceBytes);
  }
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

}  // namespace

std::vector<int64_t> shape_key(std::span<const Tensor> inputs) {
  std::vector<int64_t> key;
  for (const Tensor& input : inputs) {
    key.push_back(input.shape.rank());
    key.insert(key.end(), input.shape.begin(), input.shape.end());
  }
  return key;
}

InnerSessions::Body::~Body() {
  const std::lock_guard lock(recording_mutex());
  const RelaxedCapture relaxed;
  cudaEventSynchronize(owner->last_turn_.get());
  session.reset();
}

InnerSessions::Turn::Turn(InnerSessions& sessions, cudaStream_t stream)
    : lock_(sessions.mutex_),
      stream_(stream),
      end_(is_capturing(stream) ? nullptr : sessions.last_turn_.get()) {
  if (end_ != nullptr) check(cudaStreamWaitEvent(stream_, end_));
}

InnerSessions::Turn::~Turn() {
  if (end_ != nullptr) cudaEventRecord(end_, stream_);
}

std::shared_ptr<InnerSessions> InnerSessions::of(const std::shared_ptr<const Runtime>& runtime) {
  static std::mutex mutex;
  static auto& known = *new std::map<const void*, std::weak_ptr<InnerSessions>>;
  const std::lock_guard lock(mutex);
  std::erase_if(known, [](const auto& each) { return each.second.expired(); });
  std::shared_ptr<InnerSessions> sessions = known[runtime->owner()].lock();
  if (!sessions) known[runtime->owner()] = sessions = std::make_shared<InnerSessions>(runtime);
  return sessions;
}

InnerSessions::InnerSessions(std::shared_ptr<const Runtime> runtime)
    : runtime_(std::move(runtime)) {
  if (current_workspace != nullptr) {
    workspace_ = *current_workspace;
  } else {
    void* memory;
    check(cudaMalloc(&memory, kBlasWorkspaceBytes));
    workspace_ = Owned<void*, cudaFree>(memory);
  }
}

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

// ORT waits for the whole device when it makes a session, which would spoil any recording.
std::unique_ptr<Session> InnerSessions::open(Context& context, const NestedModel& model,
                                             bool has_fixed_shapes, bool refuses_copies) {
  const std::lock_guard lock(recording_mutex());
  const GpuSettings settings{current_device(), stream_.get(), context.allows_tf32(),
                             give_workspace,   wait_for,      has_fixed_shapes,
                             refuses_copies};
  return runtime_->open(model, &settings);
}

std::shared_ptr<InnerSessions::Body> InnerSessions::general(Context& context,
                                                            const NestedModel& model) {
  return shared({model.bytes, {}}, [&](Body& body) { body.session = open(context, model, false); });
}

std::shared_ptr<InnerSessions::Body> InnerSessions::recordable(
    Context& context, const NestedModel& model, std::span<const Tensor> inputs,
    const std::vector<bool>& is_constant) {
  return shared({model.bytes, shape_key(inputs)}, [&](Body& body) {
    body.session = open(context, model, true);
    // A first run settles its memory and cuDNN's choices, and shows the shapes of its results.
    const std::vector<Tensor> zeros = with_zeros(context, model, inputs, is_constant);
    std::vector<Tensor> outputs(model.sources.size());
    on_own_stream(context, [&] {
      body.session->run(zeros, true, [&](size_t k, const Tensor& result) {
        body.shapes[k] = result.shape;
        outputs[k] = {context.scratch(result.bytes()), result.type, result.shape};
      });
      // Kernels' arguments in pinned memory stay there, as no later run waits. A tensor would not.
      if (try_recording(*body.session, zeros, outputs)) open(context, model, true, true);
    });
  });
}

// Into a graph of its own, since a failure spoils the graph that is being recorded.
bool InnerSessions::try_recording(Session& session, std::span<const Tensor> inputs,
                                  std::span<const Tensor> outputs) {
  const std::lock_guard lock(recording_mutex());
  check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed));
  std::exception_ptr failure;
  try {
    session.issue(inputs, outputs);
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream_.get(), &graph);
  const OwnedGraph owner(graph);
  cudaGetLastError();
  if (failure) std::rethrow_exception(failure);
  check(status);
  return inspect(graph, outputs);
}

void InnerSessions::run(Context& context, Body& body, std::span<const Tensor> inputs,
                        const Session::Receive& receive) {
  on_own_stream(context, [&] {
    const bool waits = ++body.runs % kRunsBetweenWaits == 0;
    body.session->run(inputs, waits, [&](size_t k, const Tensor& result) {
      order(stream_.get(), stream_of(context));
      receive(k, result);
    });
  });
}

void InnerSessions::issue(Context& context, Body& body, std::span<const Tensor> inputs,
                          std::span<const Tensor> outputs) {
  on_own_stream(context, [&] { body.session->issue(inputs, outputs); });
}

// A stream that waits for one that is being recorded joins the recording.
void InnerSessions::on_own_stream(Context& context, const std::function<void()>& work) {
  order(stream_of(context), stream_.get());
  const auto* outer = std::exchange(current_workspace, &workspace_);
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();  // what it issued before still reads the inputs
  }
  current_workspace = outer;
  order(stream_.get(), stream_of(context));
  if (failure) std::rethrow_exception(failure);
}

void InnerSessions::order(cudaStream_t first, cudaStream_t second) {
  check(cudaEventRecord(fence_.get(), first));
  check(cudaStreamWaitEvent(second, fence_.get()));
}

}  // namespace ortweld::cuda
