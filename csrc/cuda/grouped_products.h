// Grouped products on CUDA. The host never learns the groups' sizes, so a graph can capture them.
#pragma once

#include "core/device.h"

namespace ortweld::cuda {

void multiply_groups(Context& context, Device& device, const GroupedProduct& product);

}  // namespace ortweld::cuda
