// The sessions that run the nested models of one session's nodes. Weights are inputs, so equal
// layers share them. They all run on one stream, which keeps their uses of memory in order.
#pragma once

#include <map>
#include <mutex>

#include "cuda/runtime.h"

namespace ortweld::cuda {

// Every input's rank and sizes.
using ShapeKey = std::vector<int64_t>;
ShapeKey shape_key(std::span<const Tensor> inputs);

class InnerSessions : public std::enable_shared_from_this<InnerSessions> {
 public:
  // A captured graph holds pointers to what a session's kernels keep for one shape, and free for
  // the next. So a session is either general, or is recorded and sees one set of shapes alone.
  struct Body {
    // Says whether this run of a general session has to wait for the device.
    bool count_run();

    std::shared_ptr<InnerSessions> owner;
    std::unique_ptr<Session> session;
    std::map<size_t, Shape> shapes;  // of what it computes, if it is recorded
    int64_t runs = 0;
  };

  static std::shared_ptr<InnerSessions> of(const std::shared_ptr<const Runtime>& runtime);
  explicit InnerSessions(std::shared_ptr<const Runtime> runtime) : runtime_(std::move(runtime)) {}

  // For a node that is loading: those of the inner session that it is part of, or the defaults.
  static ProviderOptions expected_options();

  // Whether this thread is running a model on made-up data, to ready it for recording.
  static bool is_rehearsing();

  cudaStream_t stream() const { return stream_.get(); }

  // All that follows needs this.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  std::shared_ptr<Body> general(const NestedModel& model, ProviderOptions options);
  // Throws if it cannot be recorded for these shapes. No stream may be capturing.
  std::shared_ptr<Body> recordable(Context& context, const NestedModel& model,
                                   const ProviderOptions& options, std::span<const Tensor> inputs,
                                   const std::vector<bool>& is_constant);

  // Has the sessions' stream wait for what the node's stream holds so far.
  void follow(Context& context) { order(stream_of(context), stream_.get()); }
  // Gives `work` a context with the sessions' stream, for which the node's stream then waits.
  void on_own_stream(Context& context, const std::function<void(Context&)>& work);

 private:
  using Key = std::tuple<std::string, ProviderOptions, ShapeKey>;

  std::shared_ptr<Body> shared(const Key& key, const std::function<void(Body&)>& fill);
  GpuSettings settings_for(const ProviderOptions& options) const;
  std::unique_ptr<Session> open(const NestedModel& model, const GpuSettings& settings) const;
  void order(cudaStream_t first, cudaStream_t second);
  bool try_recording(Session& session, std::span<const Tensor> inputs,
                     std::span<const Tensor> outputs);

  const std::shared_ptr<const Runtime> runtime_;
  const OwnedStream stream_ = make_stream();
  const OwnedEvent fence_ = make_event();
  Owned<void*, cudaFree> blas_workspace_;  // made for the first session that is recorded
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<Body>> bodies_;
};

}  // namespace ortweld::cuda
