// Runs a chain in three stages, so that a device can record its work without knowing it will run:
// find the shapes, provide the memory, issue the steps.
#pragma once

#include "core/chain.h"
#include "ops/op.h"

namespace ortweld {

class ChainRunner {
 public:
  // Reads the chain in `attribute`, and its programs in the attributes program0, program1, ...
  ChainRunner(const Node& node, const char* attribute, Device& device,
              bool takes_tensor_steps = false);

  // The inputs, then each step's result with its shape but no memory. Throws if shapes clash.
  std::vector<Tensor> plan(std::span<const Tensor> inputs) const;

  std::vector<Shape> output_shapes(std::span<const Tensor> values) const;
  std::vector<Tensor> allocate_outputs(Call& call, std::span<const Tensor> values) const;

  // Gives the steps memory: the outputs' own, or scratch.
  void place(Context& context, std::span<Tensor> values, std::span<const Tensor> outputs) const;

  // One step after another, for a chain without tensor steps.
  void issue(Context& context, std::span<const Tensor> values, void* workspace) const;

  std::span<const DType> input_types() const { return {types_.data(), input_count_}; }
  const Chain& chain() const { return chain_; }
  const Executable* executable(size_t step) const { return executables_[step].get(); }

 private:
  DType prepare(TensorStep& step, std::span<const DType> operands, std::optional<DType> stored);
  DType prepare(Product& product, std::span<const DType> operands, std::optional<DType> stored);
  DType prepare(const Program& program, std::span<const DType> operands,
                std::optional<DType> stored);

  Device& device_;
  std::vector<DType> types_;
  size_t input_count_;
  Chain chain_;
  std::vector<std::shared_ptr<const Executable>> executables_;  // null for all but programs
};

}  // namespace ortweld
