// Runtime and Session, implemented over ORT's C API.
#pragma once

#include "core/session.h"
#include "ort/abi.h"

namespace ortweld {

// What an inner session is given, besides its model.
struct InnerDomains {
  OrtCustomOpDomain *ops, *blas_hook;
};

// A domain with the one op that hands a session's cuBLAS handle to GpuSettings::prepare_blas.
OrtCustomOpDomain* make_blas_hook(const abi::Api& api);

std::shared_ptr<const Runtime> make_runtime(const abi::Api& api, const OrtKernelInfo* node,
                                            InnerDomains domains);

}  // namespace ortweld
