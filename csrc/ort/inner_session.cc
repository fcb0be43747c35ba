#include "ort/inner_session.h"

#include <utility>

#include "ort/adapters.h"

namespace ortweld {
namespace {

constexpr const char* kHookDomain = "ai.ortweld.inner";
constexpr const char* kHookOp = "Blas";

// Of the session that this thread is running. ORT runs a model's nodes on the caller's thread.
thread_local const GpuSettings* running = nullptr;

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

// How the running release names the memory of the node's device, and the pinned memory beside it.
struct NodeMemory {
  NodeAllocator device;
  NodeAllocator pinned;
};

class InnerSession final : public Session {
 public:
  InnerSession(const abi::Api& api, InnerDomains domains, const NodeMemory& memory,
               const NestedModel& model, const GpuSettings* gpu)
      : api_(api),
        inputs_(model.inputs),
        gpu_(gpu ? *gpu : GpuSettings{}),
        environment_(environment(api)),
        memory_(memory),
        waiting_(run_options("0")),
        not_waiting_(run_options("1")),
        session_(open(domains, model, gpu)) {
    for (size_t k = 0; k < model.sources.size(); ++k) {
      if (model.sources[k] == NestedModel::kComputed) outputs_.push_back(k);
    }
    for (int k : inputs_) names_.push_back(name('x', k));
    for (size_t k : outputs_) names_.push_back(name('y', k));
    for (const std::string& each : names_) name_pointers_.push_back(each.c_str());
  }

  // ORT has CUDA's own thread give back what runs have left in pinned memory. If that thread held
  // the last reference to the allocator, it would end the process.
  ~InnerSession() override {
    if (gpu_.wait == nullptr) return;
    abi::Allocator* pinned = nullptr;
    api_.ReleaseStatus(api_.CreateAllocator(session_.get(), memory_.pinned.info(), &pinned));
    gpu_.wait(gpu_.stream);
    session_.reset();
    gpu_.wait(gpu_.stream);
    api_.ReleaseAllocator(pinned);
  }

  void run(std::span<const Tensor> inputs, bool waits, const Receive& receive) override {
    const Owner<OrtIoBinding> binding = bind(inputs);
    for (size_t k : outputs_) {
      check(api_,
            api_.BindOutputToDevice(binding.get(), name('y', k).c_str(), memory_.device.info()));
    }
    execute([&] { return api_.RunWithBinding(session_.get(), for_run(waits), binding.get()); });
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

  void run_into(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                bool waits) override {
    // A loop comes here in each iteration, and a binding would take as long as a kernel's launch.
    std::vector<Owner<OrtValue>> owners;
    for (int k : inputs_) owners.push_back(wrap(inputs[k]));
    for (size_t k : outputs_) owners.push_back(wrap(outputs[k]));
    std::vector<OrtValue*> values;
    for (const Owner<OrtValue>& owner : owners) values.push_back(owner.get());
    const size_t count = inputs_.size();
    const char* const* names = name_pointers_.data();
    execute([&] {
      return api_.Run(session_.get(), for_run(waits), names, values.data(), count, names + count,
                      outputs_.size(), values.data() + count);
    });
  }

 private:
  Owner<OrtSession> open(InnerDomains domains, const NestedModel& model, const GpuSettings* gpu) {
    const auto owner = make(api_, api_.CreateSessionOptions, api_.ReleaseSessionOptions);
    OrtSessionOptions* options = owner.get();
    // Errors reach the caller, and those of the side not taken concern nobody. No API shows the
    // outer session's threads, and more than one would give each branch a pool of its own.
    make_silent_and_serial(api_, options);
    check(api_, api_.AddSessionConfigEntry(options, "session.load_model_format", "ONNX"));
    check(api_, api_.AddCustomOpDomain(options, domains.ops));
    std::string bytes = model.bytes;
    if (gpu != nullptr) {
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
    ProviderOptions settings = gpu.options;
    settings.emplace("device_id", std::to_string(memory_.device.device_id()));
    if (gpu.refuses_copies) settings.emplace("enable_cuda_graph", "1");
    if (gpu.has_fixed_shapes) settings.emplace("arena_extend_strategy", "kSameAsRequested");
    std::vector<const char*> keys;
    std::vector<const char*> values;
    for (const auto& [key, value] : settings) {
      keys.push_back(key.c_str());
      values.push_back(value.c_str());
    }
    // One call takes them all, since each call resets the options that it does not name.
    check(api_,
          api_.UpdateCUDAProviderOptions(cuda.get(), keys.data(), values.data(), keys.size()));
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
    return make(api_, api_.CreateTensorWithDataAsOrtValue, api_.ReleaseValue, memory_.device.info(),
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

  const OrtRunOptions* for_run(bool waits) const { return (waits ? waiting_ : not_waiting_).get(); }

  void execute(const std::function<OrtStatus*()>& run) {
    const GpuSettings* outer = std::exchange(running, &gpu_);
    OrtStatus* status = run();
    running = outer;
    check(api_, status);
  }

  const abi::Api& api_;
  const std::vector<int> inputs_;
  std::vector<size_t> outputs_;
  std::vector<std::string> names_;  // of the inputs, and then of the outputs
  std::vector<const char*> name_pointers_;
  const GpuSettings gpu_;
  const Owner<OrtEnv> environment_;
  const NodeMemory& memory_;
  const Owner<OrtRunOptions> waiting_, not_waiting_;
  Owner<OrtSession> session_;
};

class OrtRuntime final : public Runtime {
 public:
  OrtRuntime(const abi::Api& api, const OrtKernelInfo* node, InnerDomains domains)
      : api_(api),
        domains_(domains),
        memory_{{api, node, abi::kDefaultMemory}, {api, node, abi::kHostOutputMemory}} {
    check(api, api.KernelInfo_GetLogger(node, &logger_));
  }

  const void* owner() const override { return logger_; }

  std::unique_ptr<Session> open(const NestedModel& model, const GpuSettings* gpu) const override {
    return std::make_unique<InnerSession>(api_, domains_, memory_, model, gpu);
  }

 private:
  const abi::Api& api_;
  const InnerDomains domains_;
  const NodeMemory memory_;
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
    if (handle != nullptr && running->prepare_blas) running->prepare_blas(handle);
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
