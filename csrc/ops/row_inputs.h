// Checks a run's tensors against a row program.
#pragma once

#include "core/row_program.h"

namespace ortweld {

// Fails unless the indices and loads fit their inputs, and agree on the number of positions.
int64_t count_positions(const RowProgram& program, std::span<const Tensor> inputs);

// The entries that an index instruction reads.
RowIndex index_in(const RowInstruction& index, const Tensor& input);

// Fails unless rows of `width` elements can be gathered from it or scattered to it.
void require_table(const Shape& shape, int width, std::string_view what);

}  // namespace ortweld
