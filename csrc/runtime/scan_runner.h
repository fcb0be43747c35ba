// Runs a scan: in one kernel from the first iteration whose shapes allow it, and until then as an
// ordinary program for each iteration. So a state may be broadcast by its first update, or grow.
#pragma once

#include <mutex>
#include <set>

#include "core/device.h"
#include "passes/scan.h"

namespace ortweld {

class ProgramRunner;

class ScanRunner {
 public:
  ScanRunner(const ir::Program& program, const passes::Storage& storage, Device& device,
             IndexPolicy policy);

  void run(Context& context, std::span<const Tensor> inputs, const Allocate& allocate) const;

 private:
  class Run;
  struct Compiled;
  struct Match {
    std::shared_ptr<const Compiled> compiled;
    std::vector<int64_t> sizes;
  };

  void compile_ahead();
  // Nothing if one kernel cannot run the rest of the scan from these inputs of the body.
  std::optional<Match> find_or_compile(std::span<const Tensor> inputs) const;
  const ProgramRunner& one_iteration() const;

  passes::Scan scan_;
  Device& device_;
  IndexPolicy policy_;
  mutable std::mutex mutex_;
  mutable std::vector<std::shared_ptr<const Compiled>> cache_;  // the oldest first
  mutable std::set<std::vector<Shape>> misfits_;
  mutable std::shared_ptr<const ProgramRunner> one_iteration_;
};

}  // namespace ortweld
