// Runs a row program: checks its tensors, chooses how to walk the positions, and issues the stages.
#pragma once

#include <map>
#include <mutex>

#include "ops/op.h"

namespace ortweld {

// The shape that a scatter's result has.
using ResultShape = std::function<Shape(const Scatter&)>;

class RowsRunner {
 public:
  struct CompiledStage {
    Stage stage;
    std::unique_ptr<const StageExecutable> executable;
  };

  RowsRunner(RowProgram program, Device& device, IndexPolicy policy)
      : program_(std::move(program)), device_(device), policy_(policy) {}

  // Compiles the stages that most runs need. Others are compiled when a run first needs them.
  void prepare() const;

  // The inputs must have the types that the program was adapted to.
  void run(Context& context, std::span<const Tensor> inputs, const ResultShape& result_shape,
           const Allocate& allocate) const;

  const RowProgram& program() const { return program_; }

 private:
  std::span<const CompiledStage> stages_for(const Walks& walks) const;

  RowProgram program_;
  Device& device_;
  IndexPolicy policy_;
  mutable std::mutex mutex_;
  mutable std::map<Walks, std::vector<CompiledStage>> stages_;
};

}  // namespace ortweld
