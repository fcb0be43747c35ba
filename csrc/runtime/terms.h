// Runs steps with as little as possible in memory. Views move nothing, and a step that one other
// step reads is computed tile by tile, as that step needs it.
#pragma once

#include "core/device.h"
#include "passes/steps.h"

namespace ortweld {

struct CompiledSteps {
  std::span<const passes::Step> steps;
  std::span<const int> outputs;
  std::vector<std::shared_ptr<const Executable>> executables = {};  // null for all but kernels
};

// What a view's instruction makes of the source. A dense source always gives something.
std::optional<View> moved(const View& source, const ir::Instruction& view, const Shape& shape);

// `values` has each step's type and shape.
void run_by_tiles(const CompiledSteps& steps, Context& context, Device& device,
                  std::span<const Tensor> values, std::span<const Tensor> inputs,
                  std::span<const Tensor> outputs);

}  // namespace ortweld
