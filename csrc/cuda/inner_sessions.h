// The sessions that run the branches of one session's DeviceIf nodes. Weights are inputs, so equal
// layers share them. Their memory is busy until the device is done, so they are used in turns.
#pragma once

#include <map>
#include <mutex>

#include "cuda/runtime.h"

namespace ortweld::cuda {

// Every input's rank and sizes.
std::vector<int64_t> shape_key(std::span<const Tensor> inputs);

class InnerSessions : public std::enable_shared_from_this<InnerSessions> {
 public:
  // A recording holds pointers to what a session's kernels keep for one shape, and free for the
  // next. So a session is either general, or is recorded and sees one set of shapes alone.
  struct Body {
    ~Body();

    std::shared_ptr<InnerSessions> owner;
    std::unique_ptr<Session> session;
    std::map<size_t, Shape> shapes;  // of what it computes, if it is recorded
    int64_t runs = 0;
  };

  // Exclusive use, which on the device begins after the last turn's work.
  class Turn {
   public:
    Turn(InnerSessions& sessions, cudaStream_t stream);
    Turn(const Turn&) = delete;
    ~Turn();

   private:
    const std::lock_guard<std::mutex> lock_;
    cudaStream_t stream_;
    cudaEvent_t end_;  // null during capture: replays all come from one stream
  };

  static std::shared_ptr<InnerSessions> of(const std::shared_ptr<const Runtime>& runtime);
  explicit InnerSessions(std::shared_ptr<const Runtime> runtime);

  // All that follows needs a Turn.
  std::shared_ptr<Body> general(Context& context, const NestedModel& model);
  // Throws if it cannot be recorded for these shapes.
  std::shared_ptr<Body> recordable(Context& context, const NestedModel& model,
                                   std::span<const Tensor> inputs,
                                   const std::vector<bool>& is_constant);

  // Like Session's, and in order with the context's stream.
  void run(Context& context, Body& body, std::span<const Tensor> inputs,
           const Session::Receive& receive);
  void issue(Context& context, Body& body, std::span<const Tensor> inputs,
             std::span<const Tensor> outputs);

 private:
  using Key = std::pair<std::string, std::vector<int64_t>>;

  std::shared_ptr<Body> shared(const Key& key, const std::function<void(Body&)>& fill);
  std::unique_ptr<Session> open(Context& context, const NestedModel& model, bool has_fixed_shapes,
                                bool refuses_copies = false);
  void on_own_stream(Context& context, const std::function<void()>& work);
  void order(cudaStream_t first, cudaStream_t second);
  bool try_recording(Session& session, std::span<const Tensor> inputs,
                     std::span<const Tensor> outputs);

  const std::shared_ptr<const Runtime> runtime_;
  const OwnedStream stream_ = make_stream();
  const OwnedEvent fence_ = make_event(), last_turn_ = make_event();
  std::shared_ptr<void> workspace_;
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<Body>> bodies_;
};

}  // namespace ortweld::cuda
