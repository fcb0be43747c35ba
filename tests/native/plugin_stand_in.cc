// A plugin provider under CUDA's name, for machines without a GPU. Like the real one, it is added
// by device and takes each node for which it finds a kernel. It has no kernel of its own.
#include <onnxruntime_c_api.h>

#include <vector>

namespace {

constexpr const char* kName = "CUDAExecutionProvider";
const OrtApi* api;

OrtStatus* claim(OrtEp*, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
  size_t count;
  if (OrtStatus* error = api->Graph_GetNumNodes(graph, &count)) return error;
  std::vector<const OrtNode*> nodes(count);
  if (OrtStatus* error = api->Graph_GetNodes(graph, nodes.data(), count)) return error;
  const OrtEpApi* plugins = api->GetEpApi();
  for (const OrtNode* node : nodes) {
    const OrtKernelDef* kernel = nullptr;
    OrtStatus* error = plugins->EpGraphSupportInfo_LookUpKernel(support, node, &kernel);
    if (!error && kernel) error = plugins->EpGraphSupportInfo_AddSingleNode(support, node);
    if (error) return error;
  }
  return nullptr;
}

OrtStatus* create(OrtEpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*,
                  size_t, const OrtSessionOptions*, const OrtLogger*, OrtEp** made) noexcept {
  OrtEp& provider = *(*made = new OrtEp{});
  provider.ort_version_supported = ORT_API_VERSION;
  provider.GetName = [](const OrtEp*) noexcept { return kName; };
  provider.GetCapability = claim;
  return nullptr;
}

OrtStatus* offer(OrtEpFactory* factory, const OrtHardwareDevice* const* hardware, size_t,
                 OrtEpDevice** devices, size_t, size_t* count) noexcept {
  *count = 1;
  return api->GetEpApi()->CreateEpDevice(factory, hardware[0], nullptr, nullptr, devices);
}

}  // namespace

extern "C" OrtStatus* CreateEpFactories(const char*, const OrtApiBase* base, const OrtLogger*,
                                        OrtEpFactory** factories, size_t, size_t* count) {
  api = base->GetApi(ORT_API_VERSION);
  static OrtEpFactory factory{};
  factory.ort_version_supported = ORT_API_VERSION;
  factory.GetName = [](const OrtEpFactory*) noexcept { return kName; };
  factory.GetVendor = factory.GetName;
  factory.GetVendorId = [](const OrtEpFactory*) noexcept { return 0u; };
  factory.GetVersion = [](const OrtEpFactory*) noexcept { return "0.0.0"; };
  factory.GetSupportedDevices = offer;
  factory.CreateEp = create;
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete provider; };
  factory.IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  factory.CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** none) noexcept {
    *none = nullptr;
    return static_cast<OrtStatus*>(nullptr);
  };
  *factories = &factory;
  *count = 1;
  return nullptr;
}

extern "C" OrtStatus* ReleaseEpFactory(OrtEpFactory*) { return nullptr; }
