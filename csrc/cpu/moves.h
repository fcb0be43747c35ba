// The moves on the CPU.
#pragma once

#include "core/moves.h"

namespace ortweld::cpu {

const Mover& mover();

}  // namespace ortweld::cpu
