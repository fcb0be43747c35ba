// Runs a program of the IR: reads the sizes, finds or makes the kernels for them, and launches.
#pragma once

#include "passes/partition.h"
#include "runtime/flat_runner.h"
#include "runtime/matrix_runner.h"
#include "runtime/scan_runner.h"

namespace ortweld {

class MoveRunner;

class ProgramRunner {
 public:
  ProgramRunner(ir::Program program, passes::Storage storage, Device& device, IndexPolicy policy);

  // There is a tensor for each of the program's inputs. One that stands for `sizes` has no data.
  void run(Context& context, std::span<const Tensor> inputs, const Allocate& allocate) const;

  // Whether its kernels serve all widths, or the program states them.
  bool has_few_keys() const { return flat_ || matrices_ || is_compiled_ahead_; }

 private:
  class Compiled;
  struct Match {
    std::shared_ptr<const Compiled> compiled;
    std::vector<int64_t> sizes;
  };

  void compile_ahead();
  std::shared_ptr<const Compiled> compile(const passes::Specialized& specialized) const;
  Match find_or_compile(std::span<const Tensor> inputs) const;

  ir::Program program_;
  passes::Storage storage_;
  Device& device_;
  IndexPolicy policy_;
  std::optional<FlatRunner> flat_;
  std::optional<MatrixRunner> matrices_;
  std::shared_ptr<const MoveRunner> moves_;
  std::optional<ScanRunner> scan_;
  bool is_compiled_ahead_ = false;
  mutable std::mutex mutex_;
  mutable std::vector<std::shared_ptr<const Compiled>> cache_;  // the oldest first
};

}  // namespace ortweld
