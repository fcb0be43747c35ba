#include "cuda/nested_executable.h"

#include "cuda/branch.h"
#include "cuda/inner_sessions.h"
#include "cuda/loop.h"

namespace ortweld::cuda {
namespace {

using Body = InnerSessions::Body;

// The sessions of one nested model.
struct SideSessions {
  // For ordinary runs.
  std::shared_ptr<Body> general;
  // The inputs' shapes in its last run, and those of the results that it computed from them.
  ShapeKey last_inputs;
  std::map<size_t, Shape> last_outputs;
  // What captured graphs point into.
  std::map<ShapeKey, std::shared_ptr<Body>> recorded;
};

class CudaModels final : public NestedExecutable {
 public:
  CudaModels(Branches branches, Device& device)
      : branches_(std::move(branches)),
        device_(device),
        sessions_(InnerSessions::of(branches_.runtime)),
        options_(InnerSessions::expected_options()),
        sides_(branches_.sides.size()) {
    open_sides();
  }

  void run_if(Context& context, std::span<const Tensor> inputs, const Allocate& allocate) override {
    adopt_options(context);
    if (is_capturing(stream_of(context))) return capture_if(context, inputs, allocate);
    const bool taken = device_.read(context, static_cast<const Bool*>(inputs[0].data));
    const size_t side = Branches::side_if(taken);
    branches_.sides[side].repeat_inputs(context, device_, inputs, allocate);
    if (!branches_.sides[side].model.computes()) return;
    const auto lock = sessions_->lock();
    // The host has just waited for the node's stream, so the inputs are ready.
    sessions_->on_own_stream(context,
                             [&](Context& inner) { compute(inner, side, inputs, allocate); });
  }

  void run_loop(Context& context, const LoopForm& loop, std::span<const Tensor> inputs,
                const Allocate& allocate) override {
    adopt_options(context);
    const auto lock = sessions_->lock();
    const bool captures = is_capturing(stream_of(context));
    const bool is_empty = loop.count_is_size && inputs[0].shape[0] == 0;
    // On made-up data a condition might hold for very long.
    if (is_empty || (loop.has_condition && !captures && InnerSessions::is_rehearsing())) {
      for (size_t k = 0; k < loop.outputs(); ++k) {
        copy_to_output(context, device_, inputs[1 + k], k, allocate);
      }
      return;
    }
    if (captures) return capture_loop(context, loop, inputs, allocate);
    const Branch& body = branches_.sides[0];
    const Allocate allocate_in_order = [&](size_t k, const Shape& shape) {
      const Tensor output = allocate(k, shape);
      sessions_->follow(context);
      return output;
    };
    sessions_->follow(context);
    sessions_->on_own_stream(context, [&](Context& inner) {
      iterate(inner, device_, loop, body.model, inputs, allocate_in_order,
              [&](std::span<const Tensor> current, const Allocate& place) {
                body.repeat_inputs(inner, device_, current, place);
                compute(inner, 0, current, place);
              });
    });
  }

 private:
  // ORT waits for the whole device when it makes a session, so all are made when the model loads.
  void open_sides() {
    const auto lock = sessions_->lock();
    for (size_t side = 0; side < sides_.size(); ++side) {
      const NestedModel& model = branches_.sides[side].model;
      sides_[side].general = nullptr;
      try {
        if (model.computes()) sides_[side].general = sessions_->general(model, options_);
      } catch (const Error&) {
        // A run that needs this model tries again, and reports the fault.
      }
    }
  }

  // ORT shows the provider's options only to a node that is running.
  void adopt_options(Context& context) {
    std::call_once(first_run_, [&] {
      ProviderOptions options = context.provider_options();
      if (options == options_) return;
      options_ = std::move(options);
      open_sides();
    });
  }

  // Results go straight to their places if their shapes are known, and are copied otherwise.
  void compute(Context& inner, size_t side, std::span<const Tensor> inputs,
               const Allocate& allocate) {
    const Branch& branch = branches_.sides[side];
    SideSessions& own = sides_[side];
    branch.naming_nodes([&] {
      if (!own.general) own.general = sessions_->general(branch.model, options_);
      Session& session = *own.general->session;
      const bool waits = own.general->count_run();
      ShapeKey key = shape_key(inputs);
      if (branches_.shapes_follow_inputs && key == own.last_inputs) {
        std::vector<Tensor> outputs(branch.model.sources.size());
        for (const auto& [k, shape] : own.last_outputs) outputs[k] = allocate(k, shape);
        session.run_into(inputs, outputs, waits);
        return;
      }
      own.last_inputs.clear();
      session.run(inputs, waits, [&](size_t k, const Tensor& result) {
        copy_to_output(inner, device_, result, k, allocate);
        own.last_outputs[k] = result.shape;
      });
      own.last_inputs = std::move(key);
    });
  }

  void capture_if(Context& context, std::span<const Tensor> inputs, const Allocate& allocate) {
    const auto lock = sessions_->lock();
    const std::vector<Shape> shapes = prepare(context, 0, inputs, "If");
    require(shapes == prepare(context, 1, inputs, "If"),
            "a CUDA graph cannot hold this If: its branches differ in shape");
    std::vector<Tensor> outputs;
    for (const Shape& shape : shapes) outputs.push_back(allocate(outputs.size(), shape));
    const auto run_side = [&](Context& inner, bool taken) {
      record(inner, Branches::side_if(taken), inputs, outputs);
    };
    StreamContext inner(context, sessions_->stream());
    capture_branch(context, inner, {static_cast<const Bool*>(inputs[0].data), run_side});
  }

  void capture_loop(Context& context, const LoopForm& loop, std::span<const Tensor> inputs,
                    const Allocate& allocate) {
    const std::vector<Shape> shapes =
        prepare(context, 0, loop.first_inputs(inputs, nullptr), "loop");
    const auto run_body = [&](Context& inner, std::span<const Tensor> current,
                              std::span<const Tensor> next) { record(inner, 0, current, next); };
    StreamContext inner(context, sessions_->stream());
    cuda::capture_loop(context, inner, device_, {loop, inputs, shapes, run_body}, allocate);
  }

  // Readies a model to be recorded, and gives its results' shapes. Nothing tells a node beforehand
  // that ORT will capture it, so it has to do this in the midst.
  std::vector<Shape> prepare(Context& context, size_t side, std::span<const Tensor> inputs,
                             std::string_view op) {
    const Branch& branch = branches_.sides[side];
    std::shared_ptr<Body>& body = sides_[side].recorded[shape_key(inputs)];
    const auto open = [&] {
      body = sessions_->recordable(context, branch.model, options_, inputs, branches_.is_constant);
    };
    try {
      if (!body && branch.model.computes()) {
        outside_capture(stream_of(context), [&] { branch.naming_nodes(open); });
      }
    } catch (const Error& error) {
      fail("a CUDA graph cannot hold this ", op, ": ", error.what());
    }
    std::vector<Shape> shapes;
    for (const int source : branch.model.sources) {
      const bool is_computed = source == NestedModel::kComputed;
      shapes.push_back(is_computed ? body->shapes.at(shapes.size()) : inputs[source].shape);
    }
    return shapes;
  }

  void record(Context& inner, size_t side, std::span<const Tensor> inputs,
              std::span<const Tensor> outputs) {
    const auto place = [&](size_t k, const Shape&) { return outputs[k]; };
    branches_.sides[side].repeat_inputs(inner, device_, inputs, place);
    const std::shared_ptr<Body>& body = sides_[side].recorded.at(shape_key(inputs));
    if (body) body->session->run_into(inputs, outputs, false);
  }

  const Branches branches_;
  Device& device_;
  const std::shared_ptr<InnerSessions> sessions_;
  std::once_flag first_run_;
  ProviderOptions options_;
  std::vector<SideSessions> sides_;  // the lock of the sessions guards these
};

}  // namespace

std::unique_ptr<NestedExecutable> compile(Branches branches, Device& device) {
  return std::make_unique<CudaModels>(std::move(branches), device);
}

}  // namespace ortweld::cuda
