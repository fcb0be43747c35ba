// An ONNX model that a node carries in an attribute. It is untrusted, and ONNX Runtime will load
// it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/error.h"

namespace ortweld {

struct NestedModel {
  static constexpr size_t kMaxBytes = 16 << 20, kMaxDepth = 16, kMaxModels = 256;
  static constexpr int kComputed = -1;

  // Refuses a model past the limits, and one with more than a flat graph: a subgraph, a function,
  // an op of a foreign domain, or anything that can name a file.
  static NestedModel parse(std::string bytes, std::span<const DType> inputs,
                           std::span<const DType> outputs);

  std::string bytes;
  // The positions k of the node's inputs that it reads, as `x<k>`.
  std::vector<int> inputs;
  // For each of the node's outputs, the input that it repeats, or kComputed if it is `y<j>`.
  std::vector<int> sources;

  bool computes() const;
};

// A nested model's nodes are named `node_<k>_`, so that equal layers have equal bytes. This puts
// line k of `names` in the place of the first that a message has.
std::string with_node_names(std::string_view message, std::string_view names);

}  // namespace ortweld
