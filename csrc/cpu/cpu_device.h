#pragma once

#include "core/device.h"

namespace ortweld::cpu {

// All nodes that are loaded under one setting of ORTWELD_BF16 get the same one.
std::shared_ptr<Device> shared_device();

}  // namespace ortweld::cpu
