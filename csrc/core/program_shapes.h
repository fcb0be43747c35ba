// The shapes of a program's values for given inputs.
#pragma once

#include <optional>
#include <vector>

#include "core/program.h"
#include "core/tensor.h"

namespace ortweld {

struct ProgramShapes {
  // The space of each reduction, in order.
  std::vector<Shape> reductions;
  std::vector<Shape> outputs;
  std::vector<int64_t> counts;  // of each value's elements

  // Why the shapes do not follow from the inputs alone. With an `if` in the program that may be
  // no error: the fault may lie on a side that is not taken.
  std::optional<std::string> problem;
};

ProgramShapes infer_shapes(const Program& program, std::span<const Tensor> inputs);

}  // namespace ortweld
