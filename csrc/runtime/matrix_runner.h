// Runs the steps of the matrix schedule: by tiles on the CPU, and otherwise one launch after
// another.
#pragma once

#include "runtime/terms.h"

namespace ortweld {

class MatrixRunner {
 public:
  MatrixRunner(const ir::Program& program, const passes::Storage& storage, Device& device);

  void run(Context& context, std::span<const Tensor> inputs, const Allocate& allocate) const;

 private:
  class Shared;

  void run_side(int number, Context& context, std::span<const Tensor> inputs,
                const Allocate& allocate) const;
  bool branch_on_device(const Bool* flag, Context& context, std::span<const Tensor> inputs,
                        const Allocate& allocate) const;
  void launch(const CompiledSteps& side, Context& context, std::span<const Tensor> values,
              void* workspace) const;

  Device& device_;
  std::shared_ptr<const Shared> shared_;
  std::vector<CompiledSteps> sides_;
};

}  // namespace ortweld
