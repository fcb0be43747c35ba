// Matrix products through cuBLAS.
#pragma once

#include "core/device.h"

namespace ortweld::cuda {

int64_t prepare_matmul();
void matmul(Context& context, const MatMulJob& job);

}  // namespace ortweld::cuda
