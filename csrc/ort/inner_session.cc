#include "ort/inner_session.h"

#include <utility>

#include "ort/adapters.h"

namespace ortweld {
namespace {

constexpr const char* kHookDomain = "ai.ortweld.inner";
constexpr const char* kHookOp = "Blas";

// Of the session that this thread is running. ORT runs a model's nodes on the caller's thread.
thread_local void (*prepare_blas)(void*) = nullptr;

struct BlasHook : abi::CustomOp {
  const abi::Api& api;
};

std::string name(char letter, size_t position) {
  return std::to_string(position).insert(0, 1, letter);
}

// Protobuf merges two messages that follow each other, so this adds the node to any model. It reads
// every input, since ORT copies one that no node reads to the host.
std::string hook_node(std::span<const int> inputs) {
  const auto field = [](char number, const std::string& bytes) {
    std::string head(1, char(number << 3 | 2));
    size_t size = bytes.size();
    for (; size >= 0x80; size >>= 7) head += char(size | 0x80);
    return head + char(size) + bytes;
  };
  const std::string version_1 = "\x10\x01";
  std::string node = field(2, kHookDomain) + field(4, kHookOp) + field(7, kHookDomain);
  for (int k : inputs) node += field(1, name('x', k));
  return field(7, field(1, node)) + field(8, field(1, kHookDomain) + version_1);
}

template <class T>
using Owner = std::unique_ptr<T, void (*)(T*)>;

// Calls one of ORT's functions that make an object, which is their last parameter.
template <class T, class Create, class... Arguments>
Owner<T> make(const abi::Api& api, Create create, void (*release)(T*), Arguments... arguments) {
  T* made = nullptr;
  check(api, create(arguments..., &made));
  return {made, release};
}

// A process has one environment, so CreateEnv gives the outer session's. But before 1.23 ORT's
// Python module hides its own from the C API, which then refuses to make a second. In those three
// releases an OrtEnv is one pointer, to a logger, thread pools and allocators that a session may
// share. All may be absent, so zeros stand in for them.
Owner<OrtEnv> environment(const abi::Api& api) {
  constexpr uint32_t kOldestApiWithOneEnvironment = 23;
  try {
    return make(api, api.CreateEnv, api.ReleaseEnv, abi::kFatal, "ortweld");
  } catch (const std::exception&) {
    if (api.version >= kOldestApiWithOneEnvironment) throw;
  }
  static void* nothing_shared[64] = {};
  static void* empty = nothing_shared;
  return {reinterpret_cast<OrtEnv*>(&empty), [](OrtEnv*) {}};
}

class InnerSession final : public Session {
 public:
  InnerSession(const abi::Api& api, InnerDomains domains, const NestedModel& model,
               const GpuSettings* gpu)
      : api_(api),
        inputs_(model.inputs),
        gpu_(gpu ? *gpu : GpuSettings{}),
        environment_(environment(api)),
        memory_(make(api, api.CreateMemoryInfo, api.ReleaseMemoryInfo, gpu ? "Cuda" : "Cpu",
                     abi::kDeviceAllocator, gpu ? gpu->device : 0, abi::kDefaultMemory)),
        waiting_(run_options("0")),
        not_waiting_(run_options("1")),
        session_(open(domains, model, gpu)) {
    for (size_t k = 0; k < model.sources.size(); ++k) {
      if (model.sources[k] == NestedModel::kComputed) outputs_.push_back(k);
    }
  }

  // ORT has CUDA's own thread give back what runs have left in pinned memory. If that thread held
  // the last reference to the allocator, it would end the process.
  ~InnerSession() override {
    if (gpu_.wait == nullptr) return;
    OrtMemoryInfo* pinned = nullptr;
    abi::Allocator* allocator = nullptr;
    api_.ReleaseStatus(api_.CreateMemoryInfo("CudaPinned", abi::kDeviceAllocator, gpu_.device,
                                             abi::kHostOutputMemory, &pinned));
    if (pinned) api_.ReleaseStatus(api_.CreateAllocator(session_.get(), pinned, &allocator));
    session_.reset();
    gpu_.wait(gpu_.stream);
    api_.ReleaseAllocator(allocator);
    api_.ReleaseMemoryInfo(pinned);
  }

  void run(std::span<const Tensor> inputs, bool waits, const Receive& receive) override {
    const Owner<OrtIoBinding> binding = bind(inputs);
    for (size_t k : outputs_) {
      check(api_, api_.BindOutputToDevice(binding.get(), name('y', k).c_str(), memory_.get()));
    }
    execute(*binding, waits);
    abi::Allocator* allocator;
    check(api_, api_.GetAllocatorWithDefaultOptions(&allocator));
    OrtValue** values;
    size_t count;
    check(api_, api_.GetBoundOutputValues(binding.get(), allocator, &values, &count));
    std::vector<Owner<OrtValue>> results;
    for (OrtValue* value : std::span(values, count)) results.emplace_back(value, api_.ReleaseValue);
    allocator->Free(allocator, values);
    for (size_t k = 0; k < count; ++k) receive(outputs_.at(k), view_of(api_, results[k].get()));
  }

  void issue(std::span<const Tensor> inputs, std::span<const Tensor> outputs) override {
    const Owner<OrtIoBinding> binding = bind(inputs);
    for (size_t k : outputs_) {
      check(api_, api_.BindOutput(binding.get(), name('y', k).c_str(), wrap(outputs[k]).get()));
    }
    execute(*binding, false);
  }

 private:
  Owner<OrtSession> open(InnerDomains domains, const NestedModel& model, const GpuSettings* gpu) {
    const auto owner = make(api_, api_.CreateSessionOptions, api_.ReleaseSessionOptions);
    OrtSessionOptions* options = owner.get();
    // Errors reach the caller, and those of the side not taken concern nobody.
    check(api_, api_.SetSessionLogSeverityLevel(options, abi::kFatal));
    // A logger of its own, since the environment may have none.
    const abi::Log discard = [](void*, int, const char*, const char*, const char*, const char*) {};
    check(api_, api_.SetUserLoggingFunction(options, discard, nullptr));
    check(api_, api_.AddSessionConfigEntry(options, "session.load_model_format", "ONNX"));
    check(api_, api_.AddSessionConfigEntry(options, "session.intra_op.allow_spinning", "0"));
    check(api_, api_.AddCustomOpDomain(options, domains.ops));
    std::string bytes = model.bytes;
    if (gpu != nullptr) {
      check(api_, api_.SetIntraOpNumThreads(options, 1));
      // With a pattern, the second run would take all of its memory anew.
      check(api_, api_.DisableMemPattern(options));
      check(api_, api_.AddCustomOpDomain(options, domains.blas_hook));
      add_cuda(options, *gpu);
      bytes += hook_node(model.inputs);
    }
    return make(api_, api_.CreateSessionFromArray, api_.ReleaseSession, environment_.get(),
                bytes.data(), bytes.size(), options);
  }

  void add_cuda(OrtSessionOptions* options, const GpuSettings& gpu) const {
    const auto cuda = make(api_, api_.CreateCUDAProviderOptions, api_.ReleaseCUDAProviderOptions);
    const std::string device = std::to_string(gpu.device);
    const char* keys[] = {"device_id", "use_tf32", "enable_cuda_graph", "arena_extend_strategy"};
    const char* values[] = {device.c_str(), gpu.allows_tf32 ? "1" : "0",
                            gpu.refuses_copies ? "1" : "0",
                            gpu.has_fixed_shapes ? "kSameAsRequested" : "kNextPowerOfTwo"};
    check(api_, api_.UpdateCUDAProviderOptions(cuda.get(), keys, values, std::size(keys)));
    check(api_,
          api_.UpdateCUDAProviderOptionsWithValue(cuda.get(), "user_compute_stream", gpu.stream));
    check(api_, api_.SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda.get()));
  }

  Owner<OrtRunOptions> run_options(const char* skips_wait) const {
    auto options = make(api_, api_.CreateRunOptions, api_.ReleaseRunOptions);
    check(api_, api_.RunOptionsSetRunLogSeverityLevel(options.get(), abi::kFatal));
    check(api_, api_.AddRunConfigEntry(options.get(), "disable_synchronize_execution_providers",
                                       skips_wait));
    return options;
  }

  Owner<OrtValue> wrap(const Tensor& tensor) const {
    return make(api_, api_.CreateTensorWithDataAsOrtValue, api_.ReleaseValue, memory_.get(),
                tensor.data, size_t(tensor.bytes()), tensor.shape.data(), tensor.shape.size(),
                int(tensor.type));
  }

  Owner<OrtIoBinding> bind(std::span<const Tensor> inputs) const {
    auto binding = make(api_, api_.CreateIoBinding, api_.ReleaseIoBinding, session_.get());
    for (int k : inputs_) {
      check(api_, api_.BindInput(binding.get(), name('x', k).c_str(), wrap(inputs[k]).get()));
    }
    return binding;
  }

  void execute(const OrtIoBinding& binding, bool waits) {
    const auto outer = std::exchange(prepare_blas, gpu_.prepare_blas);
    OrtStatus* status =
        api_.RunWithBinding(session_.get(), (waits ? waiting_ : not_waiting_).get(), &binding);
    prepare_blas = outer;
    check(api_, status);
  }

  const abi::Api& api_;
  const std::vector<int> inputs_;
  std::vector<size_t> outputs_;
  const GpuSettings gpu_;
  const Owner<OrtEnv> environment_;
  const Owner<OrtMemoryInfo> memory_;
  const Owner<OrtRunOptions> waiting_, not_waiting_;
  Owner<OrtSession> session_;
};

class OrtRuntime final : public Runtime {
 public:
  OrtRuntime(const abi::Api& api, const OrtKernelInfo* node, InnerDomains domains)
      : api_(api), domains_(domains) {
    check(api, api.KernelInfo_GetLogger(node, &logger_));
  }

  const void* owner() const override { return logger_; }

  std::unique_ptr<Session> open(const NestedModel& model, const GpuSettings* gpu) const override {
    return std::make_unique<InnerSession>(api_, domains_, model, gpu);
  }

 private:
  const abi::Api& api_;
  const InnerDomains domains_;
  const OrtLogger* logger_;
};

}  // namespace

OrtCustomOpDomain* make_blas_hook(const abi::Api& api) {
  using Op = const abi::CustomOp*;
  BlasHook& op = *new BlasHook{{}, api};  // it must outlive every session
  op.version = abi::kCustomOpVersion;
  op.GetName = [](Op) { return kHookOp; };
  op.GetExecutionProviderType = [](Op) { return "CUDAExecutionProvider"; };
  op.GetStartVersion = [](Op) { return 1; };
  op.GetInputTypeCount = op.GetOutputTypeCount = [](Op) { return size_t(1); };
  op.GetInputType = [](Op, size_t) { return abi::kAnyElementType; };
  op.GetInputCharacteristic = [](Op, size_t) { return abi::kVariadic; };
  op.GetInputMemoryType = [](Op, size_t) { return abi::kDefaultMemory; };
  op.GetVariadicInputMinArity = op.GetVariadicInputHomogeneity = [](Op) { return 0; };
  op.GetOutputType = [](Op, size_t) { return int(DType::f32); };
  op.GetOutputCharacteristic = [](Op, size_t) { return abi::kRequired; };
  op.CreateKernelV2 = [](Op o, abi::Table, const OrtKernelInfo*, void** state) -> OrtStatus* {
    *state = const_cast<abi::Api*>(&static_cast<const BlasHook*>(o)->api);
    return nullptr;
  };
  op.KernelComputeV2 = [](void* state, OrtKernelContext* context) {
    void* handle = nullptr;
    OrtStatus* status = static_cast<const abi::Api*>(state)->KernelContext_GetResource(
        context, abi::kCudaResourceVersion, abi::kCublasResource, &handle);
    if (handle != nullptr && prepare_blas != nullptr) prepare_blas(handle);
    return status;
  };
  op.KernelDestroy = [](void*) {};
  OrtCustomOpDomain* domain;
  check(api, api.CreateCustomOpDomain(kHookDomain, &domain));
  check(api, api.CustomOpDomain_Add(domain, &op));
  return domain;
}

std::shared_ptr<const Runtime> make_runtime(const abi::Api& api, const OrtKernelInfo* node,
                                            InnerDomains domains) {
  return std::make_shared<OrtRuntime>(api, node, domains);
}

}  // namespace ortweld
