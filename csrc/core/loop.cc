#include "core/loop.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace ortweld {
namespace {

Tensor row_of(const Tensor& tensor, int64_t row) {
  Tensor item{nullptr, tensor.type, Shape(tensor.shape.begin() + 1, tensor.shape.end())};
  item.data = static_cast<char*>(tensor.data) + row * item.bytes();
  return item;
}

// Scratch memory that is taken anew only for a tensor that does not fit.
class StateBuffer {
 public:
  Tensor tensor(Context& context, DType type, const Shape& shape) {
    Tensor result{data_, type, shape};
    if (result.bytes() > capacity_) {
      capacity_ = result.bytes();
      data_ = context.scratch(capacity_);
      result.data = data_;
    }
    return result;
  }

 private:
  void* data_ = nullptr;
  int64_t capacity_ = 0;
};

// The iterations' numbers in the device's memory. One copy serves many iterations.
class IterationNumbers {
 public:
  int64_t* at(Context& context, Device& device, int64_t iteration) {
    if (numbers_ == nullptr) numbers_ = context.scratch_array<int64_t>(kBatch);
    if (iteration % kBatch == 0) {
      std::array<int64_t, kBatch> batch;
      std::iota(batch.begin(), batch.end(), iteration);
      device.transfer(context, batch.data(), numbers_, sizeof(batch));
    }
    return numbers_ + iteration % kBatch;
  }

 private:
  static constexpr int64_t kBatch = 512;
  int64_t* numbers_ = nullptr;
};

}  // namespace

const Bool* LoopForm::condition(std::span<const Tensor> inputs) const {
  if (!has_condition) return nullptr;
  const Tensor& flag = inputs[1 + outputs()];
  require(flag.shape.count() == 1, "the condition must have one element, not shape ", flag.shape);
  return static_cast<const Bool*>(flag.data);
}

std::vector<Tensor> LoopForm::first_inputs(std::span<const Tensor> inputs, int64_t* counter) const {
  std::vector<Tensor> first(inputs.begin(), inputs.end());
  first[0] = {counter, DType::i64, {}};
  for (Tensor& sliced : std::span(first).last(scan_inputs)) sliced = row_of(sliced, 0);
  return first;
}

Shape stacked_shape(int64_t count, const Shape& item) {
  Shape shape = item;
  shape.insert(0, {count});
  return shape;
}

void iterate(Context& context, Device& device, const LoopForm& loop, const NestedModel& body,
             std::span<const Tensor> inputs, const Allocate& allocate, const RunBody& run_body) {
  int64_t count = loop.count_is_size ? inputs[0].shape[0] : 0;
  if (!loop.count_is_size) device.transfer(context, inputs[0].data, &count, sizeof(count));
  const bool reads_counter =
      std::ranges::count(body.inputs, 0) + std::ranges::count(body.sources, 0) != 0;

  IterationNumbers numbers;
  // An iteration reads one set of buffers and writes the other.
  std::vector<std::array<StateBuffer, 2>> buffers(loop.result_types.size());
  std::vector<Tensor> stacked(loop.outputs());
  std::vector<Tensor> current = loop.first_inputs(inputs, nullptr);
  std::vector<Tensor> next = current;
  int64_t iteration = 0;

  const Allocate place_result = [&](size_t k, const Shape& shape) {
    if (!loop.is_item(k)) {
      require(loop.scan_inputs == 0 || shape == current[1 + k].shape,
              "a Scan's state changes from ", current[1 + k].shape, " to ", shape);
      next[1 + k] = buffers[k][iteration % 2].tensor(context, loop.result_types[k], shape);
      return next[1 + k];
    }
    if (iteration == 0) stacked[k] = allocate(k, stacked_shape(count, shape));
    const Tensor item = row_of(stacked[k], iteration);
    require(item.shape.count() == shape.count(), "a scan output's item changes from ", item.shape,
            " to ", shape);
    return Tensor{item.data, item.type, shape};
  };

  for (; iteration < count; ++iteration) {
    if (loop.has_condition && !device.read(context, loop.condition(current))) break;
    if (reads_counter) current[0].data = numbers.at(context, device, iteration);
    for (size_t k = inputs.size() - loop.scan_inputs; k < inputs.size(); ++k) {
      current[k] = row_of(inputs[k], iteration);
    }
    run_body(current, place_result);
    std::swap(current, next);
  }
  const size_t unwritten = iteration == 0 ? loop.outputs() : loop.states;
  for (size_t k = 0; k < unwritten; ++k) {
    copy_to_output(context, device, current[1 + k], k, allocate);
  }
}

}  // namespace ortweld
