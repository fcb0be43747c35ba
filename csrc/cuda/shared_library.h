// NVRTC and cuBLAS are opened when first needed, so that the library loads without them.
#pragma once

#include <dlfcn.h>

#include <filesystem>

#include "cuda/runtime.h"

namespace ortweld::cuda {

class SharedLibrary {
 public:
  // `stem` is as in "nvrtc"; `package` is what to install for it.
  SharedLibrary(std::string_view stem, std::string_view package) {
    constexpr int major = CUDART_VERSION / 1000;
    const std::string soname = concat("lib", stem, ".so.", major);
    handle_ = dlopen(soname.c_str(), RTLD_NOW);
    Dl_info self;
    if (handle_ == nullptr && dladdr(reinterpret_cast<void*>(&current_device), &self) != 0) {
      // Where NVIDIA's wheels put it, seen from site-packages/ortweld.
      const auto site = std::filesystem::path(self.dli_fname).parent_path().parent_path();
      handle_ = dlopen((site / "nvidia" / concat("cu", major) / "lib" / soname).c_str(), RTLD_NOW);
    }
    require(handle_ != nullptr, "cannot find ", soname, ", which this node needs on CUDA. Install ",
            package, " (ortweld's gpu extra does), or put its folder on LD_LIBRARY_PATH");
  }

  template <class Signature>
  Signature* function(const char* name) const {
    void* address = dlsym(handle_, name);
    require(address != nullptr, "cannot find the function ", name);
    return reinterpret_cast<Signature*>(address);
  }

 private:
  void* handle_;
};

}  // namespace ortweld::cuda
