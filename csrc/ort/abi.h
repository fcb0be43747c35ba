// The part of ONNX Runtime's C ABI that this library uses. No ORT wheel ships the header, but
// OrtApi is an append-only table of function pointers, so slot numbers are enough.
// tests/native/abi_check.cc checks this against the official header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtStatus;
struct OrtValue;
struct OrtKernelInfo;
struct OrtKernelContext;
struct OrtTypeInfo;
struct OrtTensorTypeAndShapeInfo;
struct OrtMemoryInfo;
struct OrtCustomOpDomain;
struct OrtSessionOptions;
struct OrtSyncStream;
struct OrtEnv;
struct OrtLogger;
struct OrtSession;
struct OrtRunOptions;
struct OrtIoBinding;
struct OrtCUDAProviderOptionsV2;

namespace ortweld::abi {

// Release 1.N has version N of the API.
inline constexpr uint32_t kOldestApiVersion = 20, kNewestApiVersion = 28, kCustomOpVersion = 18;

// Values of ORT's enums.
inline constexpr int kFail = 1, kInvalidArgument = 2, kInvalidProtobuf = 7;
inline constexpr int kRequired = 0, kOptional = 1, kVariadic = 2;
inline constexpr int kDefaultMemory = 0, kHostInputMemory = -2, kHostOutputMemory = -1;
inline constexpr int kAnyElementType = 0, kHostDevice = 0, kFatal = 4;
inline constexpr int kExhaustiveSearch = 0, kHeuristicSearch = 1;
inline constexpr int kCudaResourceVersion = 3, kCublasResource = 10002,
                     kCudnnSearchResource = 10006, kCudaUseTf32Resource = 10011;

// The CUDA provider's switches that a running node can read.
struct CudaFlag {
  const char* name;
  int resource;
  bool is_on_by_default;
};

inline constexpr CudaFlag kCudaFlags[] = {
    {"cudnn_conv_use_max_workspace", 10007, true},
    {"cudnn_conv1d_pad_to_nc1d", 10008, false},
    {"enable_skip_layer_norm_strict_mode", 10009, false},
    {"prefer_nhwc", 10010, false},
    {"use_tf32", kCudaUseTf32Resource, true},
};

using Table = void* const*;

struct ApiBase {
  Table (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct Allocator {
  uint32_t version;
  void* (*Alloc)(Allocator*, size_t);
  void (*Free)(Allocator*, void*);
  void *Info, *Reserve, *GetStats;
  void* (*AllocOnStream)(Allocator*, size_t, OrtSyncStream*);  // since 1.23
};

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  OrtStatus* (*CreateKernelV2)(const CustomOp*, Table, const OrtKernelInfo*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  void* InferOutputShapeFn;
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
  size_t (*GetMayInplace)(int**, int**);
  void (*ReleaseMayInplace)(int*, int*);
  void* GetAliasMap;
  void* ReleaseAliasMap;
};

using Status = OrtStatus*;
using Info = const OrtKernelInfo*;
using Call = const OrtKernelContext*;
using ShapeInfo = OrtTensorTypeAndShapeInfo;
using Options = OrtSessionOptions*;
using CudaOptions = OrtCUDAProviderOptionsV2;
using Log = void (*)(void*, int, const char*, const char*, const char*, const char*);

// By the version that a function needs. conda-forge's header is too old to check the last group
// against; the kernels' tests cover it.
// X(slot, name, result, parameters...)
// clang-format off
#define ORTWELD_API_20_FUNCTIONS(X)                                                               \
  X(0,   CreateStatus,                      Status, int, const char*)                             \
  X(1,   GetErrorCode,                      int, const OrtStatus*)                                \
  X(2,   GetErrorMessage,                   const char*, const OrtStatus*)                        \
  X(26,  CreateCustomOpDomain,              Status, const char*, OrtCustomOpDomain**)             \
  X(27,  CustomOpDomain_Add,                Status, OrtCustomOpDomain*, const CustomOp*)          \
  X(28,  AddCustomOpDomain,                 Status, OrtSessionOptions*, OrtCustomOpDomain*)       \
  X(51,  GetTensorMutableData,              Status, OrtValue*, void**)                            \
  X(55,  CastTypeInfoToTensorInfo,          Status, const OrtTypeInfo*, const ShapeInfo**)        \
  X(60,  GetTensorElementType,              Status, const ShapeInfo*, int*)                       \
  X(61,  GetDimensionsCount,                Status, const ShapeInfo*, size_t*)                    \
  X(62,  GetDimensions,                     Status, const ShapeInfo*, int64_t*, size_t)           \
  X(65,  GetTensorTypeAndShape,             Status, const OrtValue*, ShapeInfo**)                 \
  X(72,  MemoryInfoGetId,                   Status, const OrtMemoryInfo*, int*)                   \
  X(77,  AllocatorGetInfo,                  Status, const Allocator*, const OrtMemoryInfo**)      \
  X(85,  KernelInfoGetAttribute_float,      Status, Info, const char*, float*)                    \
  X(86,  KernelInfoGetAttribute_int64,      Status, Info, const char*, int64_t*)                  \
  X(87,  KernelInfoGetAttribute_string,     Status, Info, const char*, char*, size_t*)            \
  X(88,  KernelContext_GetInputCount,       Status, Call, size_t*)                                \
  X(90,  KernelContext_GetInput,            Status, Call, size_t, const OrtValue**)               \
  X(91,  KernelContext_GetOutput,           Status, OrtKernelContext*, size_t, const int64_t*,    \
                                            size_t, OrtValue**)                                   \
  X(93,  ReleaseStatus,                     void, OrtStatus*)                                     \
  X(98,  ReleaseTypeInfo,                   void, OrtTypeInfo*)                                   \
  X(99,  ReleaseTensorTypeAndShapeInfo,     void, ShapeInfo*)                                     \
  X(130, AddSessionConfigEntry,             Status, OrtSessionOptions*, const char*, const char*) \
  X(132, ReleaseAllocator,                  void, Allocator*)                                     \
  X(193, KernelContext_GetGPUComputeStream, Status, Call, void**)                                 \
  X(194, GetTensorMemoryInfo,               Status, const OrtValue*, const OrtMemoryInfo**)       \
  X(225, MemoryInfoGetDeviceType,           void, const OrtMemoryInfo*, int*)                     \
  X(230, KernelInfo_GetInputCount,          Status, Info, size_t*)                                \
  X(231, KernelInfo_GetOutputCount,         Status, Info, size_t*)                                \
  X(234, KernelInfo_GetInputTypeInfo,       Status, Info, size_t, OrtTypeInfo**)                  \
  X(235, KernelInfo_GetOutputTypeInfo,      Status, Info, size_t, OrtTypeInfo**)                  \
  X(238, GetSessionConfigEntry,             Status, const OrtSessionOptions*, const char*, char*, \
                                            size_t*)                                              \
  X(244, KernelInfo_GetNodeName,            Status, Info, char*, size_t*)                         \
  X(253, KernelContext_GetAllocator,        Status, Call, const OrtMemoryInfo*, Allocator**)      \
  X(265, KernelContext_GetResource,         Status, Call, int, int, void**)                       \
  X(274, KernelContext_ParallelFor,         Status, Call, void (*)(void*, size_t), size_t,        \
                                            size_t, void*)                                        \
  X(277, KernelContext_GetScratchBuffer,    Status, Call, const OrtMemoryInfo*, size_t, void**)   \
  X(278, KernelInfoGetAllocator,            Status, Info, int, Allocator**)
// For inner sessions. Version 20 has them all.
#define ORTWELD_SESSION_FUNCTIONS(X)                                                              \
  X(3,   CreateEnv,                         Status, int, const char*, OrtEnv**)                   \
  X(8,   CreateSessionFromArray,            Status, const OrtEnv*, const void*, size_t,           \
                                            const OrtSessionOptions*, OrtSession**)               \
  X(9,   Run,                               Status, OrtSession*, const OrtRunOptions*,            \
                                            const char* const*, const OrtValue* const*, size_t,   \
                                            const char* const*, size_t, OrtValue**)               \
  X(10,  CreateSessionOptions,              Status, Options*)                                     \
  X(12,  CloneSessionOptions,               Status, const OrtSessionOptions*, Options*)           \
  X(15,  DisableProfiling,                  Status, Options)                                      \
  X(17,  DisableMemPattern,                 Status, Options)                                      \
  X(22,  SetSessionLogSeverityLevel,        Status, Options, int)                                 \
  X(24,  SetIntraOpNumThreads,              Status, Options, int)                                 \
  X(39,  CreateRunOptions,                  Status, OrtRunOptions**)                              \
  X(41,  RunOptionsSetRunLogSeverityLevel,  Status, OrtRunOptions*, int)                          \
  X(49,  CreateTensorWithDataAsOrtValue,    Status, const OrtMemoryInfo*, void*, size_t,          \
                                            const int64_t*, size_t, int, OrtValue**)              \
  X(78,  GetAllocatorWithDefaultOptions,    Status, Allocator**)                                  \
  X(92,  ReleaseEnv,                        void, OrtEnv*)                                        \
  X(95,  ReleaseSession,                    void, OrtSession*)                                    \
  X(96,  ReleaseValue,                      void, OrtValue*)                                      \
  X(97,  ReleaseRunOptions,                 void, OrtRunOptions*)                                 \
  X(100, ReleaseSessionOptions,             void, Options)                                        \
  X(131, CreateAllocator,                   Status, const OrtSession*, const OrtMemoryInfo*,      \
                                            Allocator**)                                          \
  X(133, RunWithBinding,                    Status, OrtSession*, const OrtRunOptions*,            \
                                            const OrtIoBinding*)                                  \
  X(134, CreateIoBinding,                   Status, OrtSession*, OrtIoBinding**)                  \
  X(135, ReleaseIoBinding,                  void, OrtIoBinding*)                                  \
  X(136, BindInput,                         Status, OrtIoBinding*, const char*, const OrtValue*)  \
  X(138, BindOutputToDevice,                Status, OrtIoBinding*, const char*,                   \
                                            const OrtMemoryInfo*)                                 \
  X(140, GetBoundOutputValues,              Status, const OrtIoBinding*, Allocator*,              \
                                            OrtValue***, size_t*)                                 \
  X(165, AddRunConfigEntry,                 Status, OrtRunOptions*, const char*, const char*)     \
  X(204, SessionOptionsAppendExecutionProvider_CUDA_V2,                                           \
                                            Status, Options, const CudaOptions*)                  \
  X(205, CreateCUDAProviderOptions,         Status, CudaOptions**)                                \
  X(206, UpdateCUDAProviderOptions,         Status, CudaOptions*, const char* const*,             \
                                            const char* const*, size_t)                           \
  X(208, ReleaseCUDAProviderOptions,        void, CudaOptions*)                                   \
  X(236, KernelInfoGetAttribute_tensor,     Status, Info, const char*, Allocator*, OrtValue**)    \
  X(245, KernelInfo_GetLogger,              Status, Info, const OrtLogger**)                      \
  X(249, KernelInfoGetConstantInput_tensor, Status, Info, size_t, int*, const OrtValue**)         \
  X(254, GetBuildInfoString,                const char*)                                          \
  X(263, UpdateCUDAProviderOptionsWithValue,                                                      \
                                            Status, CudaOptions*, const char*, void*)             \
  X(266, SetUserLoggingFunction,            Status, Options, Log, void*)
#define ORTWELD_API_24_FUNCTIONS(X)                                                               \
  X(414, GetTensorElementTypeAndShapeDataReference,                                               \
                                            Status, const OrtValue*, int*, const int64_t**, size_t*)
#define ORTWELD_API_28_FUNCTIONS(X)                                                               \
  X(423, KernelContext_GetSyncStream,       Status, Call, OrtSyncStream**)
// clang-format on

// A function that is newer than the runtime is null.
struct Api {
  Api(Table table, uint32_t version) : version(version) {
#define X(slot, name, ...) name = reinterpret_cast<decltype(name)>(table[slot]);
    ORTWELD_API_20_FUNCTIONS(X)
    ORTWELD_SESSION_FUNCTIONS(X)
    if (version < 24) return;
    ORTWELD_API_24_FUNCTIONS(X)
    if (version < 28) return;
    ORTWELD_API_28_FUNCTIONS(X)
#undef X
  }

  uint32_t version;
#define X(slot, name, Result, ...) Result (*name)(__VA_ARGS__) = nullptr;
  ORTWELD_API_20_FUNCTIONS(X)
  ORTWELD_SESSION_FUNCTIONS(X)
  ORTWELD_API_24_FUNCTIONS(X)
  ORTWELD_API_28_FUNCTIONS(X)
#undef X
};

}  // namespace ortweld::abi
