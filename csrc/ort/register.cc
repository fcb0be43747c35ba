// The library's entry point: registers every op for every provider that was built.
#include <array>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include "cpu/cpu_device.h"
#include "ort/adapters.h"
#ifdef ORTWELD_WITH_CUDA
#include "cuda/cuda_device.h"
#endif

namespace ortweld {
namespace {

struct Provider {
  const char* name;
  bool is_gpu;
  std::shared_ptr<Device> (*make_device)(int id);
};

constexpr Provider kProviders[] = {
    {"CPUExecutionProvider", false, [](int) { return cpu::shared_device(); }},
#ifdef ORTWELD_WITH_CUDA
    {"CUDAExecutionProvider", true, cuda::make_device},
#endif
};

template <class Action>
OrtStatus* to_status(const abi::Api& api, Action&& action) {
  try {
    action();
    return nullptr;
  } catch (const Error& error) {
    return api.CreateStatus(abi::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(abi::kFail, error.what());
  }
}

struct Registration : abi::CustomOp {
  const abi::Api& api;
  const OpDefinition& definition;
  const Provider& provider;
  const InnerDomains& inner;
};

const Registration& self(const abi::CustomOp* op) { return *static_cast<const Registration*>(op); }

class NodeState {
 public:
  NodeState(const Registration& op, const OrtKernelInfo* info)
      : op_(op), allocator_(op.api, info, abi::kDefaultMemory) {
    const OrtNode node(op.api, info, op.inner);
    try {
      device_ = op.provider.make_device(allocator_.device_id());
      device_->enter([&] { kernel_ = load_kernel(op.definition, node, *device_); });
    } catch (const Error& error) {
      // ORT names the node when a run fails, but not when a load does.
      fail(kDomain, ".", op.definition.name, " node ", excerpt(node.name()), ": ", error.what());
    }
  }

  OrtStatus* run(OrtKernelContext* context) const {
    return to_status(op_.api, [&] {
      OrtCall call(op_.api, context, op_.definition, allocator_.info(),
                   op_.provider.is_gpu ? device_.get() : nullptr);
      try {
        device_->enter([&] { kernel_->run(call); });
      } catch (...) {
        device_->abandon(call);
        throw;
      }
    });
  }

 private:
  const Registration& op_;
  const NodeAllocator allocator_;
  std::shared_ptr<Device> device_;
  std::unique_ptr<Kernel> kernel_;
};

// ORT's callback takes no op, so there is one for each position.
template <int kPosition>
size_t may_become_output(int** inputs, int** outputs) {
  static int input = kPosition, output = 0;
  *inputs = &input;
  *outputs = &output;
  return 1;
}

int characteristic_of(Input::Kind kind) {
  if (kind == Input::Kind::required) return abi::kRequired;
  if (kind == Input::Kind::variadic) return abi::kVariadic;
  return abi::kOptional;
}

// Every input takes any type, and the outputs are variadic and mixed. ORT then takes output types
// from the model's value_info, and the kernels check types themselves.
abi::CustomOp callbacks(const OpDefinition& definition) {
  using Op = const abi::CustomOp*;
  abi::CustomOp op{};
  op.version = abi::kCustomOpVersion;
  op.GetName = [](Op o) { return self(o).definition.name; };
  op.GetExecutionProviderType = [](Op o) { return self(o).provider.name; };
  op.GetStartVersion = [](Op) { return kOpsetVersion; };
  op.GetInputTypeCount = [](Op o) { return self(o).definition.inputs.size(); };
  op.GetOutputTypeCount = [](Op) { return size_t(1); };
  op.GetInputType = op.GetOutputType = [](Op, size_t) { return abi::kAnyElementType; };
  op.GetInputCharacteristic = [](Op o, size_t k) {
    return characteristic_of(self(o).definition.inputs[k].kind);
  };
  op.GetOutputCharacteristic = [](Op, size_t) { return abi::kVariadic; };
  op.GetInputMemoryType = [](Op o, size_t k) {
    const bool is_shape = self(o).definition.inputs[k].kind == Input::Kind::shape;
    return is_shape ? abi::kHostInputMemory : abi::kDefaultMemory;
  };
  op.GetVariadicInputMinArity = op.GetVariadicOutputMinArity = [](Op) { return 1; };
  op.GetVariadicInputHomogeneity = op.GetVariadicOutputHomogeneity = [](Op) { return 0; };
  op.CreateKernelV2 = [](Op o, abi::Table, const OrtKernelInfo* info, void** state) {
    return to_status(self(o).api, [&] { *state = new NodeState(self(o), info); });
  };
  op.KernelComputeV2 = [](void* state, OrtKernelContext* context) {
    return static_cast<const NodeState*>(state)->run(context);
  };
  op.KernelDestroy = [](void* state) { delete static_cast<NodeState*>(state); };
  constexpr std::array kInPlace{may_become_output<0>, may_become_output<1>, may_become_output<2>};
  for (size_t k = 0; k < definition.inputs.size(); ++k) {
    if (definition.inputs[k].may_become_output) op.GetMayInplace = kInPlace.at(k);
  }
  op.ReleaseMayInplace = [](int*, int*) {};
  return op;
}

// From 1.27 on, a provider may claim a call of one overload of a function, and leave the rest to be
// inlined. But an op that ORT has a schema for is never inlined, and ORT makes the schema from the
// first registration. So that one is for a version that no model has, and the kernel's has no
// signature that could disagree with the function's.
constexpr uint32_t kOldestApiWithOverloads = 27;
constexpr Provider kNoProvider{"NoExecutionProvider", false, nullptr};

abi::CustomOp without_schema(const OpDefinition& definition, const Provider& provider) {
  using Op = const abi::CustomOp*;
  abi::CustomOp op = callbacks(definition);
  op.GetInputTypeCount = op.GetOutputTypeCount = [](Op) { return size_t(0); };
  if (&provider == &kNoProvider) op.GetStartVersion = [](Op) { return 999; };
  return op;
}

// The branches of a DeviceIf run in sessions of the built-in CUDA provider. The plugin provider has
// the same name, and comes with a runtime that either lacks the built-in one or says so.
bool has_built_in_cuda(const abi::Api& api) {
  abi::CudaOptions* options = nullptr;
  const Owner<OrtStatus> error(api.CreateCUDAProviderOptions(&options), api.ReleaseStatus);
  if (error) return false;
  api.ReleaseCUDAProviderOptions(options);
  return std::strstr(api.GetBuildInfoString(), "cuda-plugin-ep=") == nullptr;
}

class Domains {
 public:
  explicit Domains(const abi::Api& functions) : api(functions) {
    inner_ = {make(false), make_blas_hook(api)};
    with_definitions = make(true);
  }

  OrtCustomOpDomain* kernels_only() const { return inner_.ops; }

  const abi::Api api;
  OrtCustomOpDomain* with_definitions;  // the CPU runs those of the ops that are for the GPU

 private:
  OrtCustomOpDomain* make(bool uses_definitions) {
    OrtCustomOpDomain* domain;
    check(api, api.CreateCustomOpDomain(kDomain, &domain));
    for (const OpDefinition* op : kOps) {
      const bool is_claimed = uses_definitions && op->is_for_gpu;
      const bool runs_on_gpu = !op->is_cpu_only && (!op->is_for_gpu || has_built_in_cuda(api));
      for (const Provider& each : kProviders) {
        if (each.is_gpu && !runs_on_gpu) continue;
        const Provider& provider = is_claimed && !each.is_gpu ? kNoProvider : each;
        const abi::CustomOp custom = is_claimed ? without_schema(*op, provider) : callbacks(*op);
        ops_.push_back({custom, api, *op, provider, inner_});
        check(api, api.CustomOpDomain_Add(domain, &ops_.back()));
      }
    }
    return domain;
  }

  InnerDomains inner_;
  std::deque<Registration> ops_;
};

// A process may hold several ONNX Runtimes, each with a table and objects of its own.
const Domains& domains_for(abi::Table table, const abi::Api& api) {
  static std::mutex mutex;
  // Never freed: they must outlive every session, and the library is never unloaded.
  static auto& domains = *new std::map<abi::Table, Domains>;
  const std::lock_guard lock(mutex);
  return domains.try_emplace(table, api).first->second;
}

// A short entry, or nothing.
std::string setting(const abi::Api& api, const OrtSessionOptions* options, const char* key) {
  char found[32] = "";
  size_t size = sizeof(found);
  if (OrtStatus* absent = api.GetSessionConfigEntry(options, key, found, &size)) {
    api.ReleaseStatus(absent);
  }
  return found;
}

// Whether the options lack the domain. A copy of them gets it and loads a damaged model, which ORT
// reads only if it accepts the domains.
bool accepts(const abi::Api& api, const OrtSessionOptions* options, OrtCustomOpDomain* domain) {
  const auto copy = make(api, api.CloneSessionOptions, api.ReleaseSessionOptions, options);
  make_silent_and_serial(api, copy.get());
  check(api, api.DisableProfiling(copy.get()));
  check(api, api.AddCustomOpDomain(copy.get(), domain));
  constexpr char kDamaged = '\xff';
  OrtSession* none = nullptr;
  const Owner<OrtStatus> status(
      api.CreateSessionFromArray(environment(api).get(), &kDamaged, 1, copy.get(), &none),
      api.ReleaseStatus);
  return api.GetErrorCode(status.get()) == abi::kInvalidProtobuf;
}

// ORT refuses options that hold a domain twice, and cannot say whether they hold it, so they get a
// mark. That is their own address, since `get_session_options()` copies entries but no domains. A
// copy can also come to lie where freed options did, and only a trial tells it from the original.
void add_once(const Domains& domains, uint32_t version, OrtSessionOptions* options) {
  constexpr const char* kKey = "ortweld.registered";
  constexpr uint32_t kOldestApiThatClonesDomains = 22;
  const abi::Api& api = domains.api;
  const bool kernels_only =
      version < kOldestApiWithOverloads || setting(api, options, "ortweld.kernels_only") == "1";
  OrtCustomOpDomain* domain = kernels_only ? domains.kernels_only() : domains.with_definitions;
  const std::string mark = concat(static_cast<void*>(options));
  if (setting(api, options, kKey) != mark) {
    check(api, api.AddSessionConfigEntry(options, kKey, mark.c_str()));
  } else if (version < kOldestApiThatClonesDomains || !accepts(api, options, domain)) {
    return;
  }
  check(api, api.AddCustomOpDomain(options, domain));
}

// From the release's number, since GetApi prints a complaint about a version that it lacks.
uint32_t api_version_of(const char* release) {
  uint32_t major = 0, minor = 0;
  if (std::sscanf(release, "%u.%u", &major, &minor) != 2) return 0;
  return major > 1 ? abi::kNewestApiVersion : lesser(minor, abi::kNewestApiVersion);
}

OrtStatus* register_ops(OrtSessionOptions* options, const abi::ApiBase& base) {
  const char* release = base.GetVersionString();
  const uint32_t version = api_version_of(release);
  const abi::Table table = version < abi::kOldestApiVersion ? nullptr : base.GetApi(version);
  if (table == nullptr) {
    const auto create_status =
        reinterpret_cast<decltype(abi::Api::CreateStatus)>(base.GetApi(1)[0]);
    const std::string message =
        concat("ortweld needs ONNX Runtime 1.", abi::kOldestApiVersion, " or newer, not ", release);
    return create_status(abi::kFail, message.c_str());
  }
  const abi::Api api(table, version);
  return to_status(api, [&] { add_once(domains_for(table, api), version, options); });
}

}  // namespace
}  // namespace ortweld

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const ortweld::abi::ApiBase* base) {
  return ortweld::register_ops(options, *base);
}
