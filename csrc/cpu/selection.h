#pragma once

#include "core/selection.h"

namespace ortweld::cpu {

std::unique_ptr<const SelectionExecutable> compile(const Selection& selection);

}  // namespace ortweld::cpu
