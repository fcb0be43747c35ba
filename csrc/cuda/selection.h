#pragma once

#include "core/selection.h"

namespace ortweld::cuda {

std::unique_ptr<const SelectionExecutable> compile(const Selection& selection, Device& device);

}  // namespace ortweld::cuda
