#pragma once

#include "core/device.h"

namespace ortweld::cpu {

// The order of each sum depends on the shapes alone, not on the number of threads.
void matmul(Context& context, const MatMulJob& job);

}  // namespace ortweld::cpu
