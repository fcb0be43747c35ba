// Records a loop into the CUDA graph that ONNX Runtime is capturing, as a WHILE node.
#pragma once

#include "core/loop.h"
#include "cuda/runtime.h"

namespace ortweld::cuda {

struct LoopJob {
  const LoopForm& form;
  std::span<const Tensor> inputs;
  std::span<const Shape> result_shapes;
  // Issues the body's work, from these inputs to these results.
  std::function<void(Context&, std::span<const Tensor>, std::span<const Tensor>)> run_body;
};

// Adds the loop to the capture of the context's stream. Its body is captured on that of `inner`.
void capture_loop(Context& context, Context& inner, Device&, const LoopJob&, const Allocate&);

}  // namespace ortweld::cuda
