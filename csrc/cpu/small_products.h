// A batch of small matrices is multiplied without packing, and many of them share a tile.
#pragma once

#include "core/term.h"

namespace ortweld::cpu {

bool is_small(const MatrixTerm& product);

// Whether its columns are fewer than a register transposes at once, and long enough for `dots`.
inline bool has_few_long_columns(const MatrixTerm& product) {
  return product.columns < 16 && product.operands[1].rows >= 32;
}

// Sets `rows_per_matrix` in the products that are small, and tells whether there are any.
bool mark_small_products(MatrixTerm& term);

// Makes the rows of all batches those of one, if they lie evenly apart wherever they are read and
// in the target. Only the right factors keep their batches.
bool stack_batches(MatrixTerm& term, Placement& target, int64_t batches);

}  // namespace ortweld::cpu
