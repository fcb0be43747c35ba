#include "core/chain_shapes.h"

#include <algorithm>

#include "core/program_shapes.h"

namespace ortweld {
namespace {

Shape listed_sizes(const Tensor& list) {
  const int64_t count = list.shape.count();
  require(list.shape.rank() == 1 && count <= kMaxScalarRank && (list.data || count == 0),
          "a shape must be a short vector among the node's inputs");
  const auto* sizes = static_cast<const int64_t*>(list.data);
  return Shape(sizes, sizes + count);
}

Shape after_reshape(const Shape& source, const Shape& wanted, bool allows_zero) {
  Shape shape = wanted;
  for (size_t d = 0; d < shape.size() && d < source.size(); ++d) {
    if (shape[d] == 0 && !allows_zero) shape[d] = source[d];
  }
  const auto past = wanted.begin() + lesser(source.size(), wanted.size());
  bool fits = allows_zero || std::find(past, wanted.end(), 0) == wanted.end();
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    *open = 1;
    // As in ONNX Runtime, a 0 that both shapes have leaves the other sizes to decide.
    Shape before = source, after = shape;
    if (shape.count() == 0 && source.count() == 0) {
      std::ranges::replace(before, 0, 1);
      std::ranges::replace(after, 0, 1);
    }
    fits &= after.count() > 0 && before.count() % after.count() == 0;
    if (fits) *open = before.count() / after.count();
  }
  require(fits && shape.count() == source.count(), "cannot reshape ", source, " to ", wanted);
  return shape;
}

Shape after_batched(const Shape& a, const Shape& b) {
  std::optional<Shape> shape;
  if (a.rank() >= 2 && b.rank() >= 2 && a.back() == b[b.size() - 2]) {
    shape = broadcast(Shape(a.begin(), a.end() - 2), Shape(b.begin(), b.end() - 2));
  }
  require(shape.has_value(), "cannot multiply ", a, " by ", b);
  shape->insert(shape->end(), {a[a.size() - 2], b.back()});
  return *shape;
}

Shape after_concat(std::span<const Tensor> pieces) {
  Shape shape = pieces[0].shape;
  for (const Tensor& piece : pieces.subspan(1)) {
    require(piece.shape.size() == shape.size() &&
                std::equal(shape.begin(), shape.end() - 1, piece.shape.begin()),
            "cannot concatenate ", pieces[0].shape, " and ", piece.shape);
    shape.back() += piece.shape.back();
  }
  return shape;
}

}  // namespace

Shape result_shape(const Product& product, std::span<const Tensor> operands) {
  const Shape &a = operands[0].shape, &b = operands[1].shape;
  require(a.rank() > 0 && b.rank() == 2 && a.back() == b[product.transpose_b], "cannot multiply ",
          a, " by ", b, product.transpose_b ? " transposed" : "");
  Shape shape = a;
  shape.back() = b[!product.transpose_b];
  return shape;
}

Shape result_shape(const Program& program, std::span<const Tensor> operands) {
  ProgramShapes shapes = infer_shapes(program, operands);
  if (shapes.problem) fail(*shapes.problem);
  return std::move(shapes.outputs[0]);
}

Shape result_shape(const TensorStep& step, std::span<const Tensor> operands) {
  using Kind = TensorStep::Kind;
  const std::vector<int64_t>& numbers = step.numbers;
  Shape shape = operands[0].shape;
  const int rank = shape.rank();
  require(rank > 0 || step.kind < Kind::slice, "a step is given a scalar");
  switch (step.kind) {
    case Kind::reshape:
      return after_reshape(shape, listed_sizes(operands[1]), numbers[0] != 0);
    case Kind::unsqueeze:
      require(-rank - 1 <= numbers[0] && numbers[0] <= rank, shape, " has no axis ", numbers[0]);
      shape.insert(shape.begin() + (numbers[0] + rank + 1) % (rank + 1), 1);
      return shape;
    case Kind::expand: {
      const Shape sizes = listed_sizes(operands[1]);
      const std::optional<Shape> both = broadcast(shape, sizes);
      require(both.has_value(), "cannot expand ", shape, " to ", sizes);
      return *both;
    }
    case Kind::transpose:
      require(numbers.size() == shape.size(), shape, " does not have ", numbers.size(), " axes");
      for (int d = 0; d < rank; ++d) shape[d] = operands[0].shape[numbers[d]];
      return shape;
    case Kind::slice:
      shape.back() = greater<int64_t>(
          clamped_bound(numbers[1], shape.back()) - clamped_bound(numbers[0], shape.back()), 0);
      return shape;
    case Kind::concat:
      return after_concat(operands);
    case Kind::softmax:
      return shape;
    case Kind::batched:
      return after_batched(shape, operands[1].shape);
    case Kind::conv:
      break;
  }
  const std::vector<WindowAxis> window = window_of(step, shape, operands[1].shape);
  shape[1] = operands[1].shape[0];
  for (size_t d = 0; d < window.size(); ++d) shape[d + 2] = window[d].output;
  return shape;
}

std::vector<WindowAxis> window_of(const TensorStep& conv, const Shape& image, const Shape& kernel) {
  const size_t rank = conv.numbers.size() / 4;
  require(image.size() == rank + 2 && kernel.size() == rank + 2 && image[1] == kernel[1],
          "cannot convolve ", image, " with ", kernel);
  std::vector<WindowAxis> window;
  for (size_t d = 0; d < rank; ++d) {
    const auto number = [&](size_t k) { return conv.numbers[k * rank + d]; };
    WindowAxis axis{image[d + 2], kernel[d + 2], number(0), number(1), number(2), 0};
    const int64_t padded = axis.input + number(2) + number(3);
    require(axis.kernel > 0 && padded > 0 && axis.kernel - 1 <= (padded - 1) / axis.dilation,
            "cannot convolve ", image, " with ", kernel);
    axis.output = (padded - 1 - (axis.kernel - 1) * axis.dilation) / axis.stride + 1;
    window.push_back(axis);
  }
  return window;
}

}  // namespace ortweld
