// The nested models of a node: an If's branches, or a loop's body.
#pragma once

#include "core/session.h"

namespace ortweld {

class Context;
class Device;
struct LoopForm;

// Gives the tensor for an output of this shape.
using Allocate = std::function<Tensor(size_t output, const Shape&)>;

struct Branch {
  NestedModel model;
  std::string node_names;

  // Copies each input that the branch only repeats.
  void repeat_inputs(Context&, Device&, std::span<const Tensor> inputs, const Allocate&) const;

  // An error from `action` gets the name that the user knows the node by.
  void naming_nodes(const std::function<void()>& action) const;
};

struct Branches {
  std::shared_ptr<const Runtime> runtime;
  std::vector<Branch> sides;      // then and else, or the body
  std::vector<bool> is_constant;  // for each of the node's inputs
  // Equal shapes of the inputs give a side's results equal shapes, whatever the data.
  bool shapes_follow_inputs = false;

  static size_t side_if(bool condition) { return condition ? 0 : 1; }
};

class NestedExecutable {
 public:
  virtual ~NestedExecutable() = default;
  // The first input is the condition.
  virtual void run_if(Context&, std::span<const Tensor> inputs, const Allocate&) = 0;
  virtual void run_loop(Context&, const LoopForm&, std::span<const Tensor> inputs,
                        const Allocate&) = 0;
};

void copy_to_output(Context&, Device&, const Tensor& source, size_t output, const Allocate&);

}  // namespace ortweld
