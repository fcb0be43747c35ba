#include "ort/adapters.h"

#include <atomic>
#include <cstring>
#include <exception>

namespace ortweld {
namespace {

bool succeeded(const abi::Api& api, OrtStatus* status) {
  if (status != nullptr) api.ReleaseStatus(status);
  return status == nullptr;
}

}  // namespace

Tensor view_of(const abi::Api& api, const OrtValue* value) {
  Tensor tensor;
  int type;
  size_t rank;
  if (api.GetTensorElementTypeAndShapeDataReference != nullptr) {
    const int64_t* sizes;
    check(api, api.GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
    tensor.shape.assign(sizes, sizes + rank);
  } else {
    abi::ShapeInfo* info;
    check(api, api.GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<abi::ShapeInfo, decltype(api.ReleaseTensorTypeAndShapeInfo)> owner(
        info, api.ReleaseTensorTypeAndShapeInfo);
    check(api, api.GetTensorElementType(info, &type));
    check(api, api.GetDimensionsCount(info, &rank));
    tensor.shape.resize(rank);
    check(api, api.GetDimensions(info, tensor.shape.data(), rank));
  }
  tensor.type = DType(type);
  check(api, api.GetTensorMutableData(const_cast<OrtValue*>(value), &tensor.data));
  return tensor;
}

// Only the message tells an attribute that is absent from one of another type, or from a tensor in
// a data file, which older releases cannot read.
bool OrtNode::found(const char* attribute, OrtStatus* status) const {
  if (status == nullptr) return true;
  const Owner<OrtStatus> owner(status, api_.ReleaseStatus);
  const char* message = api_.GetErrorMessage(status);
  if (std::strstr(message, "No attribute") != nullptr) return false;
  if (std::strstr(message, "type don't match") != nullptr) fail_on_attribute_type(attribute);
  fail("ONNX Runtime cannot read the attribute '", attribute, "': ", message);
}

std::optional<int64_t> OrtNode::integer(const char* attribute) const {
  int64_t value;
  if (!found(attribute, api_.KernelInfoGetAttribute_int64(info_, attribute, &value)))
    return std::nullopt;
  return value;
}

std::optional<float> OrtNode::real(const char* attribute) const {
  float value;
  if (!found(attribute, api_.KernelInfoGetAttribute_float(info_, attribute, &value)))
    return std::nullopt;
  return value;
}

std::optional<std::string> OrtNode::text(const char* attribute) const {
  size_t size = 0;
  if (!found(attribute, api_.KernelInfoGetAttribute_string(info_, attribute, nullptr, &size))) {
    return std::nullopt;
  }
  std::string value(size, '\0');
  check(api_, api_.KernelInfoGetAttribute_string(info_, attribute, value.data(), &size));
  value.resize(size - 1);
  return value;
}

std::optional<std::string> OrtNode::bytes(const char* attribute) const {
  abi::Allocator* allocator;
  check(api_, api_.GetAllocatorWithDefaultOptions(&allocator));
  OrtValue* value;
  if (!found(attribute, api_.KernelInfoGetAttribute_tensor(info_, attribute, allocator, &value))) {
    return std::nullopt;
  }
  const std::unique_ptr<OrtValue, decltype(api_.ReleaseValue)> owner(value, api_.ReleaseValue);
  const Tensor tensor = view_of(api_, value);
  if (tensor.type != DType::u8) fail_on_attribute_type(attribute);
  return std::string(std::string_view(static_cast<const char*>(tensor.data), tensor.bytes()));
}

std::string OrtNode::name() const {
  size_t size = 0;
  if (!succeeded(api_, api_.KernelInfo_GetNodeName(info_, nullptr, &size))) return "";
  std::string value(size, '\0');
  if (!succeeded(api_, api_.KernelInfo_GetNodeName(info_, value.data(), &size))) return "";
  return value.c_str();
}

size_t OrtNode::output_count() const {
  size_t count;
  check(api_, api_.KernelInfo_GetOutputCount(info_, &count));
  return count;
}

std::vector<DType> OrtNode::input_types(size_t first) const {
  size_t count;
  check(api_, api_.KernelInfo_GetInputCount(info_, &count));
  std::vector<DType> types;
  for (size_t k = first; k < count; ++k) {
    OrtTypeInfo* info;
    // ORT has no type for an input that is left out.
    const Owner<OrtStatus> absent(api_.KernelInfo_GetInputTypeInfo(info_, k, &info),
                                  api_.ReleaseStatus);
    types.push_back(absent ? DType::absent : take_element_type(info));
  }
  return types;
}

std::vector<DType> OrtNode::output_types() const {
  std::vector<DType> types;
  for (size_t k = 0; k < output_count(); ++k) {
    OrtTypeInfo* info;
    check(api_, api_.KernelInfo_GetOutputTypeInfo(info_, k, &info));
    types.push_back(take_element_type(info));
  }
  return types;
}

DType OrtNode::take_element_type(OrtTypeInfo* info) const {
  const Owner<OrtTypeInfo> owner(info, api_.ReleaseTypeInfo);
  const abi::ShapeInfo* tensor = nullptr;
  check(api_, api_.CastTypeInfoToTensorInfo(info, &tensor));
  require(tensor != nullptr, "inputs and outputs must be tensors");
  int type;
  check(api_, api_.GetTensorElementType(tensor, &type));
  return DType(type);
}

bool OrtNode::is_constant(size_t input) const {
  int answer = 0;
  const OrtValue* value;
  check(api_, api_.KernelInfoGetConstantInput_tensor(info_, input, &answer, &value));
  return answer != 0;
}

std::shared_ptr<const Runtime> OrtNode::runtime() const {
  return make_runtime(api_, info_, domains_);
}

OrtCall::~OrtCall() {
  for (void* buffer : buffers_) {
    if (buffer != nullptr) allocator_->Free(allocator_, buffer);
  }
  if (allocator_ != nullptr) api_.ReleaseAllocator(allocator_);
}

std::optional<Tensor> OrtCall::optional_input(size_t position) {
  size_t count;
  check(api_, api_.KernelContext_GetInputCount(context_, &count));
  const OrtValue* value = nullptr;
  if (position < count) check(api_, api_.KernelContext_GetInput(context_, position, &value));
  if (value == nullptr) return std::nullopt;
  Tensor tensor = view_of(api_, value);
  if (gpu_ != nullptr && definition_.inputs[0].kind == Input::Kind::shape) {
    const Input& input = definition_.inputs[lesser(position, definition_.inputs.size() - 1)];
    place(tensor, value, input.kind == Input::Kind::shape);
  }
  return tensor;
}

// When one value is both a node's shape input and another of its inputs, ORT hands over the same
// memory for both. It merges equal constants, so even a sound model can come to that.
void OrtCall::place(Tensor& tensor, const OrtValue* value, bool on_host) {
  const OrtMemoryInfo* memory;
  check(api_, api_.GetTensorMemoryInfo(value, &memory));
  int device;
  api_.MemoryInfoGetDeviceType(memory, &device);
  const int64_t bytes = tensor.bytes();
  if ((device == abi::kHostDevice) == on_host || bytes == 0) return;
  void* copy = on_host ? host_copies_.emplace_back(ceil_div(bytes, 8)).data() : scratch(bytes);
  gpu_->transfer(*this, tensor.data, copy, bytes);
  tensor.data = copy;
}

Tensor OrtCall::output(size_t position, DType type, const Shape& shape) {
  shape.count();  // rejects absurd sizes
  OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetOutput(context_, position, shape.data(), shape.size(), &value));
  require(value != nullptr, "output ", position, " is missing");
  Tensor tensor = view_of(api_, value);
  require(stores(tensor.type, type) && tensor.shape == shape, "output ", position,
          " is declared as ", tensor.type, tensor.shape, ", but is ", type, shape);
  return tensor;
}

void* OrtCall::scratch(int64_t bytes) {
  if (bytes == 0) return nullptr;
  if (void* small = gpu_ == nullptr ? small_buffers_.take(bytes) : nullptr) return small;
  if (allocator_ == nullptr) {
    check(api_, api_.KernelContext_GetAllocator(context_, memory_, &allocator_));
  }
  buffers_.push_back(nullptr);
  void*& buffer = buffers_.back();
  buffer = gpu_ == nullptr ? allocator_->Alloc(allocator_, bytes) : allocate_on_stream(bytes);
  require(buffer != nullptr, "cannot allocate ", bytes, " bytes");
  return buffer;
}

// Memory that is tied to the stream may be freed while kernels still use it.
void* OrtCall::allocate_on_stream(int64_t bytes) {
  if (api_.KernelContext_GetSyncStream != nullptr) {
    OrtSyncStream* stream = nullptr;
    check(api_, api_.KernelContext_GetSyncStream(context_, &stream));
    return allocator_->AllocOnStream(allocator_, bytes, stream);
  }
  // GetScratchBuffer ends the process when memory runs out, and Alloc only throws. So Alloc goes
  // first, and leaves a free block of this size in the arena.
  void* buffer = allocator_->Alloc(allocator_, bytes);
  if (buffer == nullptr) return nullptr;
  allocator_->Free(allocator_, buffer);
  check(api_, api_.KernelContext_GetScratchBuffer(context_, memory_, bytes, &buffer));
  return buffer;
}

void OrtCall::parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  if (count <= 1) {
    if (count == 1) task(0);
    return;
  }
  // An exception must not unwind through ORT's threads.
  struct Loop {
    const std::function<void(int64_t)>& task;
    std::atomic_flag failed = ATOMIC_FLAG_INIT;
    std::exception_ptr error = nullptr;
  } loop{task};
  const auto step = [](void* state, size_t k) {
    Loop& self = *static_cast<Loop*>(state);
    try {
      self.task(int64_t(k));
    } catch (...) {
      if (!self.failed.test_and_set()) self.error = std::current_exception();
    }
  };
  check(api_, api_.KernelContext_ParallelFor(context_, step, count, 0, &loop));
  if (loop.error) std::rethrow_exception(loop.error);
}

void* OrtCall::cuda_stream() {
  void* stream = nullptr;
  check(api_, api_.KernelContext_GetGPUComputeStream(context_, &stream));
  return stream;
}

// The value comes back in the pointer's bits. A provider that does not answer gives 0.
int OrtCall::cuda_option(int resource) {
  void* bits = nullptr;
  const bool answers = succeeded(
      api_, api_.KernelContext_GetResource(context_, abi::kCudaResourceVersion, resource, &bits));
  return answers ? int(reinterpret_cast<uintptr_t>(bits) & 0xff) : 0;
}

bool OrtCall::allows_tf32() { return cuda_option(abi::kCudaUseTf32Resource) != 0; }

ProviderOptions OrtCall::provider_options() {
  ProviderOptions options;
  for (const abi::CudaFlag& flag : abi::kCudaFlags) {
    const bool is_on = cuda_option(flag.resource) != 0;
    if (is_on != flag.is_on_by_default) options.emplace(flag.name, is_on ? "1" : "0");
  }
  const int search = cuda_option(abi::kCudnnSearchResource);
  if (search != abi::kExhaustiveSearch) {
    options.emplace("cudnn_conv_algo_search",
                    search == abi::kHeuristicSearch ? "HEURISTIC" : "DEFAULT");
  }
  return options;
}

}  // namespace ortweld
