// DeviceIf on the CPU, for where its definition cannot take its place.
#pragma once

#include "core/device.h"

namespace ortweld::cpu {

std::unique_ptr<IfExecutable> compile(Branches branches, Device& device);

}  // namespace ortweld::cpu
