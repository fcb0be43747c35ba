// What Aggregate and SegmentSoftmax compute, as row programs. Their widths are known only when they
// run, so a program is made for each form that a node meets.
#pragma once

#include "ops/rows_runner.h"

namespace ortweld {

// What both forms have. Programs take the index, then a plan's two tensors, then their own inputs.
struct SegmentedForm {
  DType type, index_type;
  int64_t width;
  bool has_plan, check, deterministic;

  auto operator<=>(const SegmentedForm&) const = default;
};

// Its own inputs: data, reset_value, source, source_index, operand.
struct AggregateForm : SegmentedForm {
  Reduction reduction;
  std::optional<Reduction> reset;
  std::optional<DType> source_index_type;
  std::optional<Opcode> combine, activation;
  int64_t heads;   // the operand's elements in a row
  uint32_t slope;  // as bits, so that a NaN has an order
  bool divides;

  RowProgram program() const;
  auto operator<=>(const AggregateForm&) const = default;
};

// Its own inputs: scores, floor, epsilon, zero.
struct SoftmaxForm : SegmentedForm {
  RowProgram program() const;
  auto operator<=>(const SoftmaxForm&) const = default;
};

template <class Form>
class Lowerings {
 public:
  const RowsRunner& runner_for(const Form& form, Device& device) const {
    const std::lock_guard lock(mutex_);
    if (const auto known = runners_.find(form); known != runners_.end()) return known->second;
    const IndexPolicy policy{form.check, form.deterministic};
    return runners_.try_emplace(form, form.program(), device, policy).first->second;
  }

 private:
  mutable std::mutex mutex_;
  mutable std::map<Form, RowsRunner> runners_;
};

}  // namespace ortweld
