// Launches the grouped products of one run. Those by one index sort and check it once.
#pragma once

#include <map>

#include "core/device.h"
#include "passes/partition.h"

namespace ortweld {

class GroupedRunner {
 public:
  GroupedRunner(Context& context, Device& device, IndexPolicy policy)
      : context_(context), device_(device), policy_(policy) {}

  void run(const passes::GroupedDot& dot, int64_t positions, std::span<const Tensor> inputs,
           void* result);

 private:
  struct Grouping {
    const void* index;
    int64_t length, positions, matrices;

    auto operator<=>(const Grouping&) const = default;
  };

  Context& context_;
  Device& device_;
  IndexPolicy policy_;
  std::map<Grouping, Plan> groupings_;
};

}  // namespace ortweld
