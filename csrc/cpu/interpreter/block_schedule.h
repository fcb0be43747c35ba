#pragma once

#include "cpu/interpreter/bytecode.h"

namespace ortweld::cpu {

// Runs an elementwise program on the calling thread. Its inputs are blocks of one size, and the
// rows of its one output lie `out_stride` elements apart.
void run_on_blocks(const Bytecode& code, std::span<const Block> inputs, char* out,
                   int64_t out_stride, int64_t rows, int64_t columns);

}  // namespace ortweld::cpu
