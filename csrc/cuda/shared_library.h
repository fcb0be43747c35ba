// NVRTC and cuBLAS are opened when first needed, so that the library loads without them.
#pragma once

#include <dlfcn.h>

#include <filesystem>

#include "cuda/runtime.h"

namespace ortweld::cuda {

// The folder of the shared object that holds a function.
inline std::filesystem::path folder_of(void* function) {
  Dl_info info;
  return std::filesystem::path(dladdr(function, &info) != 0 ? info.dli_fname : "").parent_path();
}

class SharedLibrary {
 public:
  // `stem` is as in "nvrtc"; `package` is what to install for it.
  SharedLibrary(std::string_view stem, std::string_view package) {
    constexpr int major = CUDART_VERSION / 1000;
    const std::string soname = concat("lib", stem, ".so.", major);
    handle_ = dlopen(soname.c_str(), RTLD_NOW);
    if (handle_ == nullptr) {
      // Where NVIDIA's wheels put it, seen from site-packages/ortweld.
      const auto site = folder_of(reinterpret_cast<void*>(&current_device)).parent_path();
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
