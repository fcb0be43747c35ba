// Splits a row program into passes over its positions. This is the one place that decides what is
// written to memory between them; devices see only stages.
#pragma once

#include <functional>

#include "core/row_program.h"

namespace ortweld {

// A program's tensors are numbered so: what instruction n loads, scatters into or is kept in is n,
// and the output of store k follows the last of those.
inline int output_tensor(const RowProgram& program, size_t store) {
  return program.size() + int(store);
}

// A walk is an order of visiting the positions: as they come, or by one of a run's plans.
inline constexpr int kInOrder = -1;

// By tensor: for a scatter, the walk that it is made in; for a gather, the walk whose plan is of
// the same index and number of rows, if any.
using Walks = std::vector<int>;

// A scatter of the program: a `segment` instruction, or a store that has an index.
struct ScatterUse {
  int tensor, index, width;
  const Scatter& scatter;
};

std::vector<ScatterUse> scatters_of(const RowProgram& program);

// The walks of a run on a large graph, which are worth preparing at load.
Walks usual_walks(const RowProgram& program,
                  const std::function<bool(const Workload&)>& prefers_plan);

// Its body has no index or segment instructions, and nothing in it broadcasts but views. A load's
// `number` counts in `sources` and an `at.index` in `indices`; store k writes `targets[k]`.
struct Stage {
  RowProgram body;
  int walk = kInOrder;
  std::vector<int> indices;           // instructions of the whole program
  std::vector<int> sources, targets;  // tensors of the whole program
  bool is_scan = false;  // each position runs it again and again, as passes/scan.h explains
  // A scan's source that is false once no iteration changes anything any more. The kernel may then
  // skip an even number of them, which leaves each state in the right buffer.
  std::optional<int> condition = {};
};

std::vector<Stage> split_into_stages(const RowProgram& program, const Walks& walks);

}  // namespace ortweld
