#pragma once

#include "core/device.h"

namespace ortweld::cuda {

std::shared_ptr<Device> make_device(int id);

}  // namespace ortweld::cuda
