// Runs a program of moves, each of which is a kernel over whole tensors.
//
// All outputs are moves, and their operands are inputs. Only the source of a masked scatter may be
// computed, from inputs and from compacts.
#pragma once

#include <atomic>

#include "passes/predication.h"
#include "runtime/program_runner.h"

namespace ortweld {

class MoveRunner {
 public:
  MoveRunner(ir::Program program, const passes::Storage& storage, Device& device,
             IndexPolicy policy);

  void run(Context& context, std::span<const Tensor> inputs, const Allocate& allocate) const;

 private:
  class Run;

  passes::Storage storage_of(const passes::Part& part, int result) const;
  bool should_wait(Context& context, int64_t length) const;
  // It is compiled when a run first needs it, since on CUDA nearly all take the select.
  const ProgramRunner& runner_for(int id) const;

  ir::Program program_;
  std::vector<DType> stored_;  // by instruction
  Device& device_;
  IndexPolicy policy_;
  std::optional<passes::Part> select_;
  std::optional<ProgramRunner> select_runner_;
  std::map<int, passes::Part> parts_;  // by the instruction that each computes
  mutable std::atomic<int64_t> longest_padded_ = 0;
  mutable std::atomic<bool> is_captured_ = false;
  mutable std::mutex mutex_;
  mutable std::map<int, ProgramRunner> part_runners_;
};

}  // namespace ortweld
