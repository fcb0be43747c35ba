// A recorded body has fixed addresses, and cannot write the state that it reads. So it is recorded
// twice, and the state goes back and forth between the outputs and a spare without being copied:
//
//     WHILE going {
//       body(outputs -> spare)
//       IF going { body(spare -> outputs) } ELSE { outputs = spare }
//     }
#include "cuda/branch.h"
#include "cuda/launch.cuh"
#include "cuda/loop.h"

namespace ortweld::cuda {
namespace {

struct Progress {
  int64_t* counter;
  Bool* going;
  const int64_t* device_count;  // null if `count` is the trip count
  int64_t count;
};

__global__ void advance_loop(const Progress progress, bool is_start, const Bool* condition) {
  const int64_t iteration = is_start ? 0 : *progress.counter + 1;
  const int64_t count = progress.device_count != nullptr ? *progress.device_count : progress.count;
  *progress.counter = iteration;
  *progress.going = iteration < count && (condition == nullptr || *condition != 0);
}

template <class Word>
__global__ void move_item(Word* stacked, Word* item, int64_t words, const int64_t* row,
                          bool loads) {
  const int64_t k = thread_number();
  if (k >= words) return;
  Word& in_row = stacked[*row * words + k];
  if (loads) {
    item[k] = in_row;
  } else {
    in_row = item[k];
  }
}

// A scan input or output, and the buffer in which the body sees one row of it.
struct ScannedRows {
  Tensor stacked, item;

  void move(cudaStream_t stream, const int64_t* row, bool loads) const {
    const auto in_words = [&](auto word) {
      using Word = decltype(word);
      const int64_t words = item.bytes() / int64_t(sizeof(Word));
      if (item.bytes() % sizeof(Word) != 0 || !is_aligned(stacked.data, sizeof(Word))) return false;
      launch(move_item<Word>, words, stream, static_cast<Word*>(stacked.data),
             static_cast<Word*>(item.data), words, row, loads);
      return true;
    };
    if (!in_words(uint4()) && !in_words(uint32_t())) in_words(uint8_t());
  }
};

Tensor scratch_tensor(Context& context, DType type, const Shape& shape) {
  return {context.scratch(shape.count() * size_of(type)), type, shape};
}

class LoopRecorder {
 public:
  LoopRecorder(Context& context, Device& device, const LoopJob& job, const Allocate& allocate)
      : device_(device), job_(job), form_(job.form) {
    const Tensor& count = job.inputs[0];
    progress_.counter = context.scratch_array<int64_t>(1);
    progress_.going = context.scratch_array<Bool>(1);
    progress_.device_count = form_.count_is_size ? nullptr : static_cast<int64_t*>(count.data);
    progress_.count = form_.count_is_size ? count.shape[0] : 0;

    inputs_ = form_.first_inputs(job.inputs, progress_.counter);
    for (size_t k = inputs_.size() - form_.scan_inputs; k < inputs_.size(); ++k) {
      inputs_[k].data = context.scratch(inputs_[k].bytes());
      loads_.push_back({job.inputs[k], inputs_[k]});
    }
    for (size_t k = 0; k < form_.result_types.size(); ++k) place_result(context, k, allocate);
  }

  void record(Context& context, Context& inner) const {
    launch<1>(advance_loop, 1, stream_of(context), progress_, true, form_.condition(job_.inputs));
    const auto second_half = [&](Context& side, bool goes_on) {
      if (goes_on) return record_iteration(side, spare_, main_);
      for (size_t k = 0; k < form_.states; ++k) copy_into(side, spare_[k], main_[k]);
    };
    capture_while(context, inner, progress_.going, [&] {
      record_iteration(inner, main_, spare_);
      capture_branch(inner, inner, {progress_.going, second_half});
    });
  }

 private:
  void place_result(Context& context, size_t k, const Allocate& allocate) {
    const Shape& shape = job_.result_shapes[k];
    const Tensor spare = scratch_tensor(context, form_.result_types[k], shape);
    spare_.push_back(spare);
    if (form_.is_item(k)) {
      main_.push_back(spare);
      stores_.push_back({allocate(k, stacked_shape(progress_.count, shape)), spare});
      return;
    }
    const Tensor& initial = job_.inputs[1 + k];
    const bool is_state = k < form_.states;
    require(is_state ? shape == initial.shape : shape.count() == initial.shape.count(),
            "a CUDA graph cannot hold this loop: its state changes from ", initial.shape, " to ",
            shape);
    main_.push_back(is_state ? allocate(k, shape) : scratch_tensor(context, spare.type, shape));
    copy_into(context, initial, main_.back());
  }

  void record_iteration(Context& context, std::span<const Tensor> from,
                        std::span<const Tensor> to) const {
    const cudaStream_t stream = stream_of(context);
    std::vector<Tensor> inputs = inputs_;
    for (size_t k = 0; k < from.size(); ++k) {
      if (!form_.is_item(k)) inputs[1 + k].data = from[k].data;
    }
    for (const ScannedRows& rows : loads_) rows.move(stream, progress_.counter, true);
    job_.run_body(context, inputs, to);
    for (const ScannedRows& rows : stores_) rows.move(stream, progress_.counter, false);
    const void* condition = form_.has_condition ? to.back().data : nullptr;
    launch<1>(advance_loop, 1, stream, progress_, false, static_cast<const Bool*>(condition));
  }

  void copy_into(Context& context, const Tensor& source, const Tensor& target) const {
    copy_to_output(context, device_, source, 0, [&](size_t, const Shape&) { return target; });
  }

  Device& device_;
  const LoopJob& job_;
  const LoopForm& form_;
  Progress progress_;
  std::vector<Tensor> inputs_;        // the body's
  std::vector<Tensor> main_, spare_;  // a place for each of its results
  std::vector<ScannedRows> loads_, stores_;
};

}  // namespace

void capture_loop(Context& context, Context& inner, Device& device, const LoopJob& job,
                  const Allocate& allocate) {
  LoopRecorder(context, device, job, allocate).record(context, inner);
}

}  // namespace ortweld::cuda
