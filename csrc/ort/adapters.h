// Node and Call, implemented over ORT's C API.
#pragma once

#include "ops/op.h"
#include "ort/inner_session.h"
#include "ort/objects.h"
#include "ort/thread_scratch.h"

namespace ortweld {

Tensor view_of(const abi::Api& api, const OrtValue* value);

class OrtNode final : public Node {
 public:
  OrtNode(const abi::Api& api, const OrtKernelInfo* info, InnerDomains domains)
      : api_(api), info_(info), domains_(domains) {}

  std::optional<int64_t> integer(const char* attribute) const override;
  std::optional<float> real(const char* attribute) const override;
  std::optional<std::string> text(const char* attribute) const override;
  std::optional<std::string> bytes(const char* attribute) const override;
  size_t output_count() const override;
  std::vector<DType> input_types(size_t first) const override;
  std::vector<DType> output_types() const override;
  bool is_constant(size_t input) const override;
  std::shared_ptr<const Runtime> runtime() const override;

  std::string name() const;

 private:
  bool found(const char* attribute, OrtStatus* status) const;
  DType take_element_type(OrtTypeInfo* info) const;

  const abi::Api& api_;
  const OrtKernelInfo* info_;
  InnerDomains domains_;
};

class OrtCall final : public Call {
 public:
  // `memory` describes the device that scratch memory comes from. `gpu` is null on the CPU.
  OrtCall(const abi::Api& api, OrtKernelContext* context, const OpDefinition& definition,
          const OrtMemoryInfo* memory, Device* gpu)
      : api_(api), context_(context), definition_(definition), memory_(memory), gpu_(gpu) {}
  OrtCall(const OrtCall&) = delete;
  ~OrtCall() override;

  std::optional<Tensor> optional_input(size_t position) override;
  Tensor output(size_t position, DType type, const Shape& shape) override;
  void* scratch(int64_t bytes) override;
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) override;
  void* cuda_stream() override;
  bool allows_tf32() override;
  ProviderOptions provider_options() override;

 private:
  void place(Tensor& tensor, const OrtValue* value, bool on_host);
  void* allocate_on_stream(int64_t bytes);
  int cuda_option(int resource);

  const abi::Api& api_;
  OrtKernelContext* context_;
  const OpDefinition& definition_;
  const OrtMemoryInfo* memory_;
  Device* gpu_;
  abi::Allocator* allocator_ = nullptr;
  ThreadScratch small_buffers_;
  SmallVector<void*, 4> buffers_;
  std::vector<std::vector<int64_t>> host_copies_;
};

}  // namespace ortweld
