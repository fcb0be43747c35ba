#include "cuda/compiler.h"

#include <map>

namespace ortweld::cuda {

int current_capability() {
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor) +
         device_attribute(cudaDevAttrComputeCapabilityMinor);
}

cudaLibrary_t load_library(const std::shared_ptr<Compilation>& compilation) {
  const std::string& code = wait_for_code(compilation);
  static std::mutex mutex;
  // The keys keep the code, which CUDA may read at any later time.
  static auto& libraries = *new std::map<std::shared_ptr<Compilation>, cudaLibrary_t>;
  const std::lock_guard lock(mutex);
  cudaLibrary_t& library = libraries[compilation];
  if (library == nullptr) {
    cudaLibrary_t loaded;
    check(cudaLibraryLoadData(&loaded, code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
    library = loaded;
  }
  return library;
}

void Backlog::add(const std::shared_ptr<Compilation>& compilation) {
  const std::lock_guard lock(mutex_);
  std::erase_if(compilations_, [](const auto& each) { return each.expired(); });
  compilations_.push_back(compilation);
}

void Backlog::load_all() {
  const std::lock_guard lock(mutex_);
  while (!compilations_.empty()) {
    if (const auto compilation = compilations_.back().lock()) load_library(compilation);
    compilations_.pop_back();
  }
}

}  // namespace ortweld::cuda
