#pragma once

#include "core/device.h"

namespace ortweld::cpu {

std::unique_ptr<Executable> compile(const Program& program);

}  // namespace ortweld::cpu
