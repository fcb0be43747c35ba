// Runs a chain with as little as possible in memory. Views move nothing, and a step that one other
// step reads is computed tile by tile, as that step needs it.
#pragma once

#include "ops/chain_runner.h"

namespace ortweld {

// `values` are as ChainRunner::plan gives them.
void run_by_tiles(const ChainRunner& chain, Context& context, Device& device,
                  std::span<const Tensor> values, std::span<const Tensor> outputs);

}  // namespace ortweld
