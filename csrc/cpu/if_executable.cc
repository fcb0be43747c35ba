#include "cpu/if_executable.h"

#include <mutex>

namespace ortweld::cpu {
namespace {

class HostIf final : public IfExecutable {
 public:
  HostIf(Branches branches, Device& device) : branches_(std::move(branches)), device_(device) {}

  void run(Context& context, std::span<const Tensor> inputs, const Allocate& allocate) override {
    const bool taken = device_.read(context, static_cast<const Bool*>(inputs[0].data));
    const Branch& branch = branches_.side(taken);
    branch.repeat_inputs(context, device_, inputs, allocate);
    if (!branch.model.computes()) return;
    branch.naming_nodes([&] {
      session(taken).run(inputs, true, [&](size_t k, const Tensor& result) {
        copy_to_output(context, device_, result, k, allocate);
      });
    });
  }

 private:
  // Made when first taken, so that a fault in the other side fails nothing.
  Session& session(bool taken) {
    const std::lock_guard lock(mutex_);
    std::unique_ptr<Session>& session = sessions_[taken];
    if (!session) session = branches_.runtime->open(branches_.side(taken).model, nullptr);
    return *session;
  }

  const Branches branches_;
  Device& device_;
  std::mutex mutex_;
  std::unique_ptr<Session> sessions_[2];
};

}  // namespace

std::unique_ptr<IfExecutable> compile(Branches branches, Device& device) {
  return std::make_unique<HostIf>(std::move(branches), device);
}

}  // namespace ortweld::cpu
