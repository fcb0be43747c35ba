// Runs a selection kernel on one run's tensors.
#pragma once

#include "core/selection.h"
#include "passes/partition.h"

namespace ortweld {

class SelectionRunner {
 public:
  SelectionRunner(passes::SelectionCode code, Device& device)
      : code_(std::move(code)), device_(device), executable_(device.compile(code_.selection)) {}

  // A topk fills `lists`, which are its values or indices. A nonzero allocates its result.
  void run(Context& context, std::span<const Tensor> inputs, std::span<const Tensor> lists,
           const std::function<Tensor(const Shape&)>& allocate) const;

 private:
  std::vector<Matrices> locate_operands(Context& context, std::span<const Tensor> inputs,
                                        const Shape& space) const;

  passes::SelectionCode code_;
  Device& device_;
  std::unique_ptr<const SelectionExecutable> executable_;
};

}  // namespace ortweld
