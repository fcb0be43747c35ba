// Runs a flat kernel, in one launch whenever the shapes allow it.
#pragma once

#include <map>
#include <mutex>

#include "core/device.h"

namespace ortweld {

// A kernel and, made when first needed, its relatives for runs that one launch cannot serve.
class FlatRunner {
 public:
  FlatRunner(const Program& program, Device& device);

  void run(Context& context, std::span<const Tensor> inputs, const Allocate& allocate) const;

  const Program& program() const { return executable_->program; }

 private:
  // The program's function that makes a relative, from some of its values.
  enum class Relation { slice, given, decide_true, decide_false };
  using Relative = std::pair<Relation, std::vector<int>>;

  const FlatRunner& relative(Relative key) const;
  void run_taken_side(Context& context, std::span<const Tensor> inputs, const Allocate& allocate,
                      const std::string& problem) const;
  void run_after(const std::vector<int>& values, Context& context, std::span<const Tensor> inputs,
                 const Allocate& allocate) const;
  void run_by_shape(Context& context, std::span<const Tensor> inputs, const Allocate& allocate,
                    std::span<const Shape> shapes) const;

  Device& device_;
  std::shared_ptr<const Executable> executable_;
  std::vector<size_t> reduced_outputs_;  // those that depend on a reduction
  mutable std::mutex mutex_;
  mutable std::map<Relative, std::unique_ptr<FlatRunner>> relatives_;
};

}  // namespace ortweld
