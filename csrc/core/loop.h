// A loop whose body is a nested model. docs/internals/ops.md describes DeviceLoop's inputs.
#pragma once

#include "core/device.h"

namespace ortweld {

// The body's results are the states, the items of the scan outputs, and then the condition if there
// is one. The node's input 1 + k is what result k is before the first iteration.
struct LoopForm {
  size_t states = 0, scan_outputs = 0;
  size_t scan_inputs = 0;  // the node's last inputs, of which the body sees one row
  bool has_condition = false;
  // The trip count is the first size of input 0, and not its value.
  bool count_is_size = false;
  std::vector<DType> result_types;

  size_t outputs() const { return states + scan_outputs; }
  bool is_item(size_t result) const { return result >= states && result < outputs(); }
  // The condition among the body's inputs, or null.
  const Bool* condition(std::span<const Tensor> inputs) const;
  // What the body reads in the first iteration.
  std::vector<Tensor> first_inputs(std::span<const Tensor> inputs, int64_t* counter) const;
};

// The shape of `count` items along a new first axis.
Shape stacked_shape(int64_t count, const Shape& item);

// Runs the body once. It asks `Allocate` where each result goes.
using RunBody = std::function<void(std::span<const Tensor> inputs, const Allocate&)>;

// Runs the loop with the host counting, and waiting for each condition.
void iterate(Context&, Device&, const LoopForm&, const NestedModel& body,
             std::span<const Tensor> inputs, const Allocate&, const RunBody&);

}  // namespace ortweld
