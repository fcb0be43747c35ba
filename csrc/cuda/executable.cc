// Launches a rendered program: one kernel, whatever the program holds.
#include "cuda/executable.h"

#include <algorithm>
#include <mutex>

#include "core/schedule.h"
#include "cuda/branch.h"
#include "render/program.h"

namespace ortweld::cuda {
namespace {

// Up to this many tiles, one block finishes sooner than a grid that has to meet.
constexpr int64_t kMaxTilesForOneBlock = 4;

// Under MPS, the body of a conditional node cannot hold a cooperative launch.
bool may_cooperate() { return !is_capturing_side() || !device_attribute(cudaDevAttrMpsEnabled); }

// A Meeting per stream: launches on one stream never overlap.
class Meetings {
 public:
  Meeting* on(cudaStream_t stream) {
    const std::lock_guard lock(mutex_);
    Owned<void*, cudaFree>& meeting = meetings_[stream];
    if (!meeting) {
      void* memory;
      check(cudaMalloc(&memory, sizeof(Meeting)));
      Owned<void*, cudaFree> fresh(memory);
      const OwnedStream aside = make_stream();
      check(cudaMemsetAsync(memory, 0, sizeof(Meeting), aside.get()));
      check(cudaStreamSynchronize(aside.get()));
      meeting = std::move(fresh);
    }
    return static_cast<Meeting*>(meeting.get());
  }

 private:
  std::mutex mutex_;
  std::map<cudaStream_t, Owned<void*, cudaFree>> meetings_;
};

class RenderedProgram : public Executable {
 public:
  RenderedProgram(const Program& program, Backlog& backlog)
      : Executable(program),
        passes_(schedule(program)),
        geometry_(geometry_of(program)),
        compilation_(start_compiling(render(program), current_capability())) {
    backlog.add(compilation_);
  }

  void run(Context& context, const Launch& launch) const override {
    std::vector<int64_t> words;
    words.reserve(128);
    Variant variant = Variant::dense;
    for (std::span<const Tensor> tensors : {launch.inputs, launch.outputs}) {
      if (tensors.empty()) words.push_back(0);
      for (const Tensor& tensor : tensors) {
        words.push_back(reinterpret_cast<intptr_t>(tensor.data));
        if (!is_aligned(tensor.data) && tensor.shape.count() > 1) variant = Variant::any;
      }
    }
    const size_t meeting_word = words.size();
    words.push_back(0);

    bool packs_divide = true;
    int64_t count = 0;
    for (size_t k = 0; k < passes_.size(); ++k) {
      const Layout layout = launch.layout(k, passes_[k].inputs);
      if (layout.sizes.rank() > 1) variant = std::max(variant, Variant::strided);
      packs_divide &= layout.sizes.back() % geometry_.pack_length == 0;
      count = std::max(count, layout.sizes.count());
      append_walk(layout, words);
    }
    if (variant == Variant::strided && !packs_divide) variant = Variant::any;

    const LoadedKernel& loaded = kernel_for(variant);
    const int length = variant == Variant::any ? 1 : geometry_.pack_length;
    int64_t blocks = ceil_div(count, int64_t(geometry_.block_threads) * length);
    if (passes_.size() > 1) {
      // Until memory is the limit, fewer blocks meet sooner.
      const int64_t most = blocks <= 4 * processors_ ? processors_ : kMaxCooperatingBlocks;
      blocks = blocks <= kMaxTilesForOneBlock || !may_cooperate()
                   ? 1
                   : std::min({blocks, most, loaded.resident_blocks});
    }
    const bool meets = passes_.size() > 1 && blocks > 1;
    const cudaStream_t stream = stream_of(context);
    if (meets) words[meeting_word] = reinterpret_cast<intptr_t>(meetings_.on(stream));
    void* arguments[] = {words.data()};
    const void* kernel = loaded.handle;
    const dim3 grid(unsigned(std::min<int64_t>(blocks, INT32_MAX))), block(geometry_.block_threads);
    check(meets ? cudaLaunchCooperativeKernel(kernel, grid, block, arguments, 0, stream)
                : cudaLaunchKernel(kernel, grid, block, arguments, 0, stream));
  }

 private:
  struct LoadedKernel {
    cudaKernel_t handle = nullptr;
    int64_t resident_blocks = 0;  // with reductions: all that the GPU holds
  };

  const LoadedKernel& kernel_for(Variant variant) const {
    const std::lock_guard lock(mutex_);
    LoadedKernel& kernel = kernels_[int(variant)];
    if (kernel.handle == nullptr) kernel = load(kKernelNames[int(variant)]);
    return kernel;
  }

  LoadedKernel load(const char* name) const {
    LoadedKernel kernel;
    check(cudaLibraryGetKernel(&kernel.handle, load_library(compilation_), name));
    if (passes_.size() == 1) return kernel;
    int per_processor;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        &per_processor, reinterpret_cast<const void*>(kernel.handle), geometry_.block_threads, 0));
    kernel.resident_blocks = per_processor * processors_;
    return kernel;
  }

  static void append_walk(const Layout& layout, std::vector<int64_t>& words) {
    require(layout.sizes.rank() <= kMaxRank, "broadcasting over more than ", kMaxRank,
            " dimensions is not supported on CUDA");
    const auto append_padded = [&](std::span<const int64_t> values) {
      words.insert(words.end(), values.begin(), values.end());
      words.resize(words.size() + kMaxRank - values.size());
    };
    words.insert(words.end(), {layout.sizes.count(), layout.sizes.rank()});
    append_padded(layout.sizes);
    for (const Strides& strides : layout.strides) append_padded(strides);
    if (layout.strides.empty()) append_padded({});
  }

  std::vector<Pass> passes_;
  Geometry geometry_;
  int64_t processors_ = device_attribute(cudaDevAttrMultiProcessorCount);
  std::shared_ptr<Compilation> compilation_;
  mutable std::mutex mutex_;
  mutable LoadedKernel kernels_[std::size(kKernelNames)];
  mutable Meetings meetings_;
};

}  // namespace

std::shared_ptr<const Executable> compile(const Program& program, Backlog& backlog) {
  return std::make_shared<RenderedProgram>(program.resolve(kStrategies), backlog);
}

}  // namespace ortweld::cuda
