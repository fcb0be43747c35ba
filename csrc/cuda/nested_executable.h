// DeviceIf and DeviceLoop on CUDA. In an ordinary run the host reads each condition. During a
// capture, ORT runs each nested model into the body of a conditional graph node.
#pragma once

#include "core/device.h"

namespace ortweld::cuda {

std::unique_ptr<NestedExecutable> compile(Branches branches, Device& device);

}  // namespace ortweld::cuda
