#include "cpu/nested_executable.h"

#include <mutex>

#include "core/loop.h"

namespace ortweld::cpu {
namespace {

class HostModels final : public NestedExecutable {
 public:
  HostModels(Branches branches, Device& device)
      : branches_(std::move(branches)), device_(device), sessions_(branches_.sides.size()) {}

  void run_if(Context& context, std::span<const Tensor> inputs, const Allocate& allocate) override {
    const bool taken = device_.read(context, static_cast<const Bool*>(inputs[0].data));
    run_side(context, Branches::side_if(taken), inputs, allocate);
  }

  void run_loop(Context& context, const LoopForm& loop, std::span<const Tensor> inputs,
                const Allocate& allocate) override {
    iterate(context, device_, loop, branches_.sides[0].model, inputs, allocate,
            [&](std::span<const Tensor> current, const Allocate& place) {
              run_side(context, 0, current, place);
            });
  }

 private:
  void run_side(Context& context, size_t side, std::span<const Tensor> inputs,
                const Allocate& allocate) {
    const Branch& branch = branches_.sides[side];
    branch.repeat_inputs(context, device_, inputs, allocate);
    if (!branch.model.computes()) return;
    branch.naming_nodes([&] {
      session(side).run(inputs, true, [&](size_t k, const Tensor& result) {
        copy_to_output(context, device_, result, k, allocate);
      });
    });
  }

  // Made when first run, so that a fault in a model that does not run fails nothing.
  Session& session(size_t side) {
    const std::lock_guard lock(mutex_);
    std::unique_ptr<Session>& session = sessions_[side];
    if (!session) session = branches_.runtime->open(branches_.sides[side].model, nullptr);
    return *session;
  }

  const Branches branches_;
  Device& device_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Session>> sessions_;
};

}  // namespace

std::unique_ptr<NestedExecutable> compile(Branches branches, Device& device) {
  return std::make_unique<HostModels>(std::move(branches), device);
}

}  // namespace ortweld::cpu
