#pragma once

#include <numeric>

#include "ir/program.h"
#include "ops/op.h"

namespace ortweld {

struct NodeProgram {
  ir::Program program;
  // The node's input for each of the program's. Several `sizes` with the same one read its entries
  // in turn.
  std::vector<size_t> positions;
};

inline NodeProgram with_inputs_in_order(ir::Program program, const Node& node) {
  std::vector<size_t> positions(node.input_types().size());
  std::iota(positions.begin(), positions.end(), 0);
  return {std::move(program), std::move(positions)};
}

}  // namespace ortweld
