#include "runtime/terms.h"

#include <algorithm>

#include "ir/shapes.h"

namespace ortweld {
namespace {

bool is_in_strips(const View& matrix) {
  const int64_t rows = matrix.shape[0], columns = matrix.shape[1];
  if (matrix.type != DType::bf16 || rows % kStripUnit != 0 || columns % kStripUnit != 0)
    return false;
  const Axis axes[] = {{kStripColumns, 2},
                       {columns / kStripColumns, rows * kStripColumns},
                       {2, 1},
                       {rows / 2, 2 * kStripColumns}};
  return std::ranges::equal(matrix.axes(), axes);
}

class TermBuilder {
 public:
  TermBuilder(const CompiledSteps& steps, Context& context, Device& device,
              std::span<const Tensor> values, std::span<const Tensor> inputs)
      : steps_(steps),
        context_(context),
        device_(device),
        values_(values),
        inputs_(inputs),
        views_(values.size()),
        readers_(values.size()) {
    for (const passes::Step& step : steps.steps) {
      for (int operand : step.instruction.operands) ++readers_[operand];
    }
    for (int id : steps.outputs) ++readers_[id];
  }

  void write_output(int id, const Tensor& output) {
    if (output.shape.count() == 0) return;
    const View target(output);
    write(id, target);
    views_[id] = target;
  }

 private:
  const ir::Instruction& at(int id) const { return steps_.steps[id].instruction; }
  const Shape& shape_of(int id) const { return values_[id].shape; }

  bool is_kernel(int id) const { return steps_.executables[id] != nullptr; }
  // All its rows are multiplied by one matrix.
  bool is_plain_dot(int id) const {
    return at(id).kind == ir::Kind::dot && shape_of(at(id).operands[1]).rank() == 2;
  }
  bool is_pending(int id) const { return !at(id).is_input() && !views_[id] && readers_[id] == 1; }
  bool is_lazy(int id) const { return is_pending(id) && !at(id).is_view(); }

  bool holds_product(int id) const {
    const auto holds = [&](int operand) { return holds_product(operand); };
    return is_lazy(id) && (at(id).is_product() || std::ranges::any_of(at(id).operands, holds));
  }

  // The space that suits a step: that of the product in it, or else its last two dimensions.
  Space space_of(int id) const {
    const Shape& shape = shape_of(id);
    const int64_t count = shape.count(), last = shape.empty() ? 1 : shape.back();
    if (is_plain_dot(id)) return {1, count / last, last};
    if (at(id).kind == ir::Kind::conv) return {shape[0], shape[1], shape.count(2)};
    if (is_kernel(id)) {
      for (int k : at(id).operands) {
        if (shape_of(k).count() == count && holds_product(k)) return space_of(k);
      }
    }
    const int64_t rows = shape.rank() < 2 ? 1 : shape[shape.rank() - 2];
    return {count / (rows * last), rows, last};
  }

  bool fits(int id, const Space& space) const {
    if (is_kernel(id)) return true;
    const Space own = space_of(id);
    const bool has_any_rows = is_plain_dot(id) || !at(id).is_product();
    return space.columns == own.columns && (has_any_rows || space.rows == own.rows);
  }

  View fresh(DType type, const Shape& shape) {
    return View({context_.scratch(shape.count() * size_of(type)), type, shape});
  }

  View dense(const View& view) {
    if (view.is_dense()) return view;
    View copy = fresh(view.type, view.shape);
    device_.copy(context_, view.type, view.data, view.layout(), copy.data);
    return copy;
  }

  // What cannot be done to a view can be done to a dense copy of it.
  template <class Change>
  auto changed(const View& view, Change&& change) {
    if (auto result = change(view)) return std::move(*result);
    return change(dense(view)).value();
  }

  MatrixTerm in_memory(const View& view, const Space& space) {
    Placement place = changed(view, [&](const View& each) { return each.placed(space); });
    return {MatrixTerm::Kind::memory, view.type, space.rows, space.columns, {}, std::move(place)};
  }

  const View& view_of(int id) {
    std::optional<View>& view = views_[id];
    if (view) return *view;
    if (at(id).is_input()) {
      view.emplace(values_[id]).data = static_cast<char*>(inputs_[id].data);
      return *view;
    }
    if (at(id).is_view()) {
      const auto move = [&](const View& each) { return moved(each, at(id), shape_of(id)); };
      return view.emplace(changed(view_of(at(id).operands[0]), move));
    }
    const View target = fresh(values_[id].type, shape_of(id));
    write(id, target);
    return view.emplace(target);
  }

  // The target is dense.
  void write(int id, const View& target) {
    if (write_through(id, target)) return;
    const View& source = view_of(id);
    device_.copy(context_, source.type, source.data, source.layout(), target.data);
  }

  // Reshapes and transposes of a result become the way in which it is stored.
  bool write_through(int id, const View& target) {
    if (views_[id]) return false;
    if (!at(id).is_view()) {
      const Space space = space_of(id);
      const std::optional<Placement> place = target.placed(space);
      if (place) device_.compute(context_, computed(id, space), space.batches, *place);
      return place.has_value();
    }
    const int source = at(id).operands[0];
    if (!is_pending(source) || shape_of(source).count() != shape_of(id).count()) return false;
    if (at(id).kind != ir::Kind::transpose) {
      return write_through(source, target.reshaped(shape_of(source)));
    }
    const std::vector<int>& order = at(id).axes;
    std::vector<int> inverse(order.size());
    for (size_t d = 0; d < order.size(); ++d) inverse[order[d]] = int(d);
    const std::optional<View> before = target.transposed(inverse);
    return before && write_through(source, *before);
  }

  // A value, broadcast to a shape that has the elements of the space.
  MatrixTerm operand(int id, const Shape& shape, const Space& space) {
    if (is_lazy(id) && shape_of(id).count() == shape.count() && fits(id, space)) {
      return computed(id, space);
    }
    const auto expand = [&](const View& each) { return each.expanded(shape); };
    return in_memory(changed(view_of(id), expand), space);
  }

  MatrixTerm computed(int id, const Space& space) {
    if (at(id).is_product()) return product(id, space);
    MatrixTerm term{MatrixTerm::Kind::program, values_[id].type, space.rows, space.columns};
    term.operands.reserve(at(id).operands.size());
    if (is_kernel(id)) {
      term.program = steps_.executables[id].get();
      for (int k : at(id).operands) {
        term.operands.push_back(shape_of(k).count() == 1
                                    ? repeated(view_of(k).data, values_[k].type, space)
                                    : operand(k, shape_of(id), space));
      }
      return term;
    }
    const bool is_softmax = at(id).kind == ir::Kind::softmax;
    term.kind = is_softmax ? MatrixTerm::Kind::softmax : MatrixTerm::Kind::concat;
    for (int k : at(id).operands) {
      const Space part{space.batches, space.rows, shape_of(k).back()};
      if (part.columns > 0) term.operands.push_back(operand(k, shape_of(k), part));
    }
    return term;
  }

  static MatrixTerm repeated(const void* element, DType type, const Space& space) {
    char* data = static_cast<char*>(const_cast<void*>(element));
    return {MatrixTerm::Kind::memory, type, space.rows, space.columns, {}, {data}};
  }

  MatrixTerm product(int id, const Space& space) {
    const int a = at(id).operands[0], b = at(id).operands[1];
    if (shape_of(a).count() == 0) return repeated(device_.zeros(), DType::f32, space);
    MatrixTerm term{MatrixTerm::Kind::product, DType::f32, space.rows, space.columns};
    term.arithmetic = steps_.steps[id].arithmetic;
    term.operands.reserve(2);
    if (at(id).kind == ir::Kind::conv) {
      term.operands.push_back(in_memory(view_of(b), {1, space.rows, shape_of(b).count(1)}));
      term.operands.push_back(windows(id, space));
      return term;
    }
    const int64_t depth = shape_of(a).back();
    Shape left = shape_of(id);
    left.back() = depth;
    term.operands.push_back(operand(a, left, {space.batches, space.rows, depth}));
    term.operands.push_back(right_factor(id, depth, space));
    return term;
  }

  MatrixTerm right_factor(int dot, int64_t depth, const Space& space) {
    const int id = at(dot).operands[1];
    const Space own{is_plain_dot(dot) ? 1 : space.batches, depth, space.columns};
    if (steps_.steps[dot].transposes_right) {
      constexpr int kSwapped[] = {1, 0};
      const auto swap = [&](const View& each) { return each.transposed(kSwapped); };
      return in_memory(changed(view_of(id), swap), own);
    }
    if (is_plain_dot(dot) && at(id).is_view() && is_in_strips(view_of(id))) {
      return {MatrixTerm::Kind::strips, DType::bf16, depth, space.columns, {}, {view_of(id).data}};
    }
    // It is read again for each block of rows.
    if (holds_product(id)) view_of(id);
    Shape shape = shape_of(is_plain_dot(dot) ? id : dot);
    shape.end()[-2] = depth;
    return operand(id, shape, own);
  }

  MatrixTerm windows(int conv, const Space& space) {
    const View image = dense(view_of(at(conv).operands[0]));
    const Shape& kernel = shape_of(at(conv).operands[1]);
    MatrixTerm term = in_memory(image, {space.batches, 1, image.shape.count(1)});
    term.kind = MatrixTerm::Kind::windows;
    term.rows = kernel.count(1);
    term.columns = space.columns;
    const std::vector<int64_t>& numbers = at(conv).numbers;
    const size_t rank = numbers.size() / 4;
    for (size_t d = 0; d < rank; ++d) {
      term.window.push_back({image.shape[d + 2], kernel[d + 2], numbers[d], numbers[rank + d],
                             numbers[2 * rank + d], shape_of(conv)[d + 2]});
    }
    return term;
  }

  const CompiledSteps& steps_;
  Context& context_;
  Device& device_;
  std::span<const Tensor> values_, inputs_;
  std::vector<std::optional<View>> views_;  // of the values that are in memory by now
  std::vector<int> readers_;
};

}  // namespace

std::optional<View> moved(const View& source, const ir::Instruction& view, const Shape& shape) {
  switch (view.kind) {
    case ir::Kind::broadcast:
      return source.expanded(shape);
    case ir::Kind::transpose:
      return source.transposed(view.axes);
    case ir::Kind::slice:
      return source.sliced(view.range.start, shape.back());
    case ir::Kind::crop:
      return source.sliced(ir::clamped_bound(view.numbers[0], source.shape.back()), shape.back());
    default:
      return source.reshaped(shape);
  }
}

void run_by_tiles(const CompiledSteps& steps, Context& context, Device& device,
                  std::span<const Tensor> values, std::span<const Tensor> inputs,
                  std::span<const Tensor> outputs) {
  TermBuilder builder(steps, context, device, values, inputs);
  for (size_t k = 0; k < outputs.size(); ++k) builder.write_output(steps.outputs[k], outputs[k]);
}

}  // namespace ortweld
