#pragma once

#include "core/device.h"

namespace ortweld::cuda {

std::unique_ptr<Executable> compile(const Program& program);

}  // namespace ortweld::cuda
