#pragma once

#include "core/device.h"

namespace ortweld::cuda {

std::unique_ptr<const StageExecutable> compile(const Stage& stage);

}  // namespace ortweld::cuda
