#pragma once

#include "cpu/routine.h"

namespace ortweld::cpu {

std::shared_ptr<const Executable> compile(const Program& program);

// These run an elementwise program with one output on the calling thread. `out` is dense.
const Routine& routine_of(const Executable& compiled, const std::vector<bool>& is_scalar_input);
void run_on_blocks(const Routine& routine, std::span<const Block> inputs, int64_t rows,
                   int64_t columns, void* out);

}  // namespace ortweld::cpu
