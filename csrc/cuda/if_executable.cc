#include "cuda/if_executable.h"

#include "cuda/branch.h"
#include "cuda/inner_sessions.h"

namespace ortweld::cuda {
namespace {

// Each set of shapes takes a session, which takes as long to make as hundreds of runs.
constexpr size_t kMaxShapes = 4;
constexpr int64_t kRunsBeforeNewShapes = 64;

using Body = InnerSessions::Body;

// What decides on the device, for one set of input shapes.
struct Decision {
  std::shared_ptr<Body> bodies[2];  // by the condition; null for a side that computes nothing
  std::vector<Shape> shapes;
  Brancher brancher;
  std::string obstacle;  // if there is one, the host decides
};

class RecordedIf final : public IfExecutable {
 public:
  RecordedIf(Branches branches, Device& device) : branches_(std::move(branches)), device_(device) {}

  void run(Context& context, std::span<const Tensor> inputs, const Allocate& allocate) override {
    std::call_once(first_run_, [&] { sessions_ = InnerSessions::of(branches_.runtime); });
    if (is_capturing(stream_of(context))) return capture(context, inputs, allocate);
    if (has_conditional_nodes() && decide_on_device(context, inputs, allocate)) return;
    decide_on_host(context, inputs, allocate);
  }

 private:
  // ORT runs a model before it captures it. What it captures must last as long as the session.
  void capture(Context& context, std::span<const Tensor> inputs, const Allocate& allocate) {
    const InnerSessions::Turn turn(*sessions_, stream_of(context));
    const std::vector<int64_t> key = shape_key(inputs);
    std::unique_ptr<Decision>& decision = captured_[key];
    if (!decision) decision = decisions_.take(key);
    const std::string obstacle = decision                  ? decision->obstacle
                                 : has_conditional_nodes() ? "it has not run with these shapes"
                                                           : "it needs a driver for CUDA 12.8";
    if (!decision) captured_.erase(key);
    require(obstacle.empty(), "a CUDA graph cannot hold this If: ", obstacle);
    launch(context, *decision, inputs, allocate);
  }

  bool decide_on_device(Context& context, std::span<const Tensor> inputs,
                        const Allocate& allocate) {
    const InnerSessions::Turn turn(*sessions_, stream_of(context));
    const std::vector<int64_t> key = shape_key(inputs);
    const auto captured = captured_.find(key);
    Decision* decision = captured != captured_.end()
                             ? captured->second.get()
                             : decisions_.find(key, [&] { return prepare(context, inputs); });
    if (decision == nullptr || !decision->obstacle.empty()) return false;
    try {
      return launch(context, *decision, inputs, allocate);
    } catch (const Error& error) {
      decision->obstacle = error.what();
      return false;
    }
  }

  // A fault here fails nothing: the host then runs the side that is taken, and meets its own.
  std::unique_ptr<Decision> prepare(Context& context, std::span<const Tensor> inputs) {
    auto decision = std::make_unique<Decision>();
    try {
      std::vector<Shape> shapes[2];
      std::shared_ptr<Body> bodies[2];
      for (bool taken : {true, false}) {
        const Branch& branch = branches_.side(taken);
        branch.naming_nodes([&] {
          if (!branch.model.computes()) return;
          bodies[taken] =
              sessions_->recordable(context, branch.model, inputs, branches_.is_constant);
        });
        for (int source : branch.model.sources) {
          shapes[taken].push_back(source == NestedModel::kComputed
                                      ? bodies[taken]->shapes.at(shapes[taken].size())
                                      : inputs[source].shape);
        }
      }
      require(shapes[0] == shapes[1], "its branches differ in shape");
      decision->shapes = shapes[0];
      std::ranges::move(bodies, decision->bodies);
    } catch (const Error& error) {
      cudaGetLastError();
      decision->obstacle = error.what();
    }
    return decision;
  }

  bool launch(Context& context, Decision& decision, std::span<const Tensor> inputs,
              const Allocate& allocate) {
    std::vector<Tensor> outputs;
    for (const Shape& shape : decision.shapes) outputs.push_back(allocate(outputs.size(), shape));
    const auto run_side = [&](Context& side, bool taken) {
      branches_.side(taken).repeat_inputs(side, device_, inputs, allocate);
      if (Body* body = decision.bodies[taken].get()) sessions_->issue(side, *body, inputs, outputs);
    };
    BranchJob job{static_cast<const Bool*>(inputs[0].data), run_side};
    for (std::span<const Tensor> tensors : {inputs, std::span<const Tensor>(outputs)}) {
      for (const Tensor& each : tensors) job.signature.push_back(intptr_t(each.data));
    }
    return decision.brancher.run(context, job);
  }

  void decide_on_host(Context& context, std::span<const Tensor> inputs, const Allocate& allocate) {
    const bool taken = device_.read(context, static_cast<const Bool*>(inputs[0].data));
    const Branch& branch = branches_.side(taken);
    branch.repeat_inputs(context, device_, inputs, allocate);
    if (!branch.model.computes()) return;
    const InnerSessions::Turn turn(*sessions_, stream_of(context));
    branch.naming_nodes([&] {
      if (!general_[taken]) general_[taken] = sessions_->general(context, branch.model);
      sessions_->run(context, *general_[taken], inputs, [&](size_t k, const Tensor& result) {
        copy_to_output(context, device_, result, k, allocate);
      });
    });
  }

  const Branches branches_;
  Device& device_;
  std::once_flag first_run_;
  std::shared_ptr<InnerSessions> sessions_;
  // A Turn guards these.
  std::shared_ptr<Body> general_[2];
  BoundedCache<Decision> decisions_{kMaxShapes, kRunsBeforeNewShapes};
  std::map<std::vector<int64_t>, std::unique_ptr<Decision>> captured_;
};

}  // namespace

std::unique_ptr<IfExecutable> compile(Branches branches, Device& device) {
  return std::make_unique<RecordedIf>(std::move(branches), device);
}

}  // namespace ortweld::cuda
