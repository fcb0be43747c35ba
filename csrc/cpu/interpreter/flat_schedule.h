#pragma once

#include "cpu/interpreter/bytecode.h"

namespace ortweld::cpu {

std::shared_ptr<const Executable> compile(const Program& program);

// Of an elementwise program with one output, for `run_on_blocks`.
const Bytecode& bytecode_of(const Executable& compiled, const std::vector<bool>& is_scalar_input);

}  // namespace ortweld::cpu
