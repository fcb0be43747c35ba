// DeviceIf and DeviceLoop on the CPU, for where their definitions cannot take their place.
#pragma once

#include "core/device.h"

namespace ortweld::cpu {

std::unique_ptr<NestedExecutable> compile(Branches branches, Device& device);

}  // namespace ortweld::cpu
