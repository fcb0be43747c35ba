#pragma once

#include "core/device.h"

namespace ortweld::cpu {

std::unique_ptr<Device> make_device();

}  // namespace ortweld::cpu
