// The ai.ortweld ops, free of ORT and of any one processor. See docs/internals/ops.md.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/device.h"

namespace ortweld {

inline constexpr const char* kDomain = "ai.ortweld";
inline constexpr int kOpsetVersion = 1;

// A node, as seen when the model loads.
class Node {
 public:
  virtual ~Node() = default;
  virtual std::optional<int64_t> integer(const char* attribute) const = 0;
  virtual std::optional<float> real(const char* attribute) const = 0;
  virtual std::optional<std::string> text(const char* attribute) const = 0;
  // The contents of a uint8 tensor.
  virtual std::optional<std::string> bytes(const char* attribute) const = 0;
  virtual size_t output_count() const = 0;

  virtual std::vector<DType> input_types(size_t first = 0) const = 0;
  virtual std::vector<DType> output_types() const = 0;
  virtual bool is_constant(size_t input) const = 0;
  virtual std::shared_ptr<const Runtime> runtime() const = 0;

  std::string required_text(const char* attribute) const {
    const std::optional<std::string> value = text(attribute);
    require(value.has_value(), "the string attribute '", attribute, "' is missing");
    return *value;
  }

 protected:
  // Counting it as absent would silently give the default.
  [[noreturn]] static void fail_on_attribute_type(const char* attribute) {
    fail("the attribute '", attribute, "' has the wrong type");
  }
};

// One run of a node.
class Call : public Context {
 public:
  virtual std::optional<Tensor> optional_input(size_t position) = 0;

  // Fails unless the model gave the output a type that stores `type`.
  virtual Tensor output(size_t position, DType type, const Shape& shape) = 0;

  Tensor input(size_t position) {
    std::optional<Tensor> tensor = optional_input(position);
    require(tensor.has_value(), "input ", position, " is missing");
    return std::move(*tensor);
  }

  // The inputs from `first` on, which must still have the types they had at load.
  std::vector<Tensor> inputs(size_t first, std::span<const DType> types) {
    std::vector<Tensor> tensors;
    tensors.reserve(types.size());
    for (DType type : types) {
      tensors.push_back(input(first + tensors.size()));
      require(tensors.back().type == type, "an input is ", tensors.back().type, ", not ", type);
    }
    return tensors;
  }
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(Call& call) const = 0;
};

struct Input {
  enum class Kind {
    shape,  // optional, and read on the host
    required,
    optional,
    variadic,
  };
  std::string_view name;
  Kind kind = Kind::required;
  bool may_become_output = false;  // when nothing else reads it
};

inline constexpr Input kAnyInputs[] = {{"inputs", Input::Kind::variadic}};

// A name that the signature lacks does not compile.
consteval size_t position_of(std::span<const Input> inputs, std::string_view name) {
  size_t position = 0;
  while (inputs[position].name != name) ++position;
  return position;
}

// The one table of signatures: ORT's schemas, the kernels and the rewriter all read it.
struct OpDefinition {
  const char* name;
  std::span<const Input> inputs;
  std::unique_ptr<Kernel> (*create)(const Node&, Device&);
  // On the CPU no kernel can beat its definition, so that runs instead wherever ORT allows.
  bool is_for_gpu = false;
  bool is_cpu_only = false;
};

extern const OpDefinition kCompute, kCpuCompute, kComputeInPlace;
extern const OpDefinition kScatterElements, kScatterND, kGroup, kDeviceIf, kDeviceLoop;
// These are no longer written. csrc/upgrade turns them into programs.
extern const OpDefinition kFused, kRows, kAggregate, kSegmentSoftmax, kDense, kTiled, kConditional;

inline constexpr const OpDefinition* kOps[] = {
    &kCompute,   &kCpuCompute,     &kComputeInPlace, &kScatterElements, &kScatterND,
    &kGroup,     &kDeviceIf,       &kDeviceLoop,     &kFused,           &kRows,
    &kAggregate, &kSegmentSoftmax, &kDense,          &kTiled,           &kConditional};

inline std::unique_ptr<Kernel> load_kernel(const OpDefinition& op, const Node& node,
                                           Device& device) {
  // Asked for a string output on a GPU, ORT would construct the strings in device memory.
  for (DType type : node.output_types()) {
    require(size_of(type) > 0, "an output is declared as ", type);
  }
  return op.create(node, device);
}

template <class K>
std::unique_ptr<Kernel> create_kernel(const Node& node, Device& device) {
  return std::make_unique<K>(node, device);
}

}  // namespace ortweld
