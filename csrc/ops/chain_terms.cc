#include "ops/chain_terms.h"

#include <algorithm>

#include "core/chain_shapes.h"

namespace ortweld {
namespace {

using StepKind = TensorStep::Kind;

class TermBuilder {
 public:
  TermBuilder(const ChainRunner& runner, Context& context, Device& device,
              std::span<const Tensor> values)
      : runner_(runner),
        context_(context),
        device_(device),
        values_(values),
        first_step_(int(runner.input_types().size())),
        views_(values.size()),
        readers_(values.size()) {
    for (const Step& step : runner.chain().steps) {
      for (int operand : step.operands) ++readers_[operand];
    }
    for (int id : runner.chain().outputs) ++readers_[id];
  }

  void write_output(int id, const Tensor& output) {
    if (output.shape.count() == 0) return;
    const View target(output);
    write(id, target);
    views_[id] = target;
  }

 private:
  const Step& step_of(int id) const { return runner_.chain().steps[id - first_step_]; }
  const Shape& shape_of(int id) const { return values_[id].shape; }

  template <class Action>
  const Action* as(int id) const {
    return id < first_step_ ? nullptr : std::get_if<Action>(&step_of(id).action);
  }
  bool is(int id, StepKind kind) const {
    return as<TensorStep>(id) && as<TensorStep>(id)->kind == kind;
  }
  bool is_view(int id) const { return as<TensorStep>(id) && as<TensorStep>(id)->is_view(); }
  bool is_product(int id) const {
    return as<Product>(id) || (as<TensorStep>(id) && as<TensorStep>(id)->is_product());
  }
  bool is_pending(int id) const { return id >= first_step_ && !views_[id] && readers_[id] == 1; }
  bool is_lazy(int id) const { return is_pending(id) && !is_view(id); }

  bool holds_product(int id) const {
    return is_lazy(id) && (is_product(id) || std::ranges::any_of(step_of(id).operands, [&](int k) {
                             return holds_product(k);
                           }));
  }

  // The space that suits a step: that of the product in it, or else its last two dimensions.
  Space space_of(int id) const {
    const Shape& shape = shape_of(id);
    const int64_t count = shape.count(), last = shape.empty() ? 1 : shape.back();
    if (as<Product>(id)) return {1, count / last, last};
    if (is(id, StepKind::conv)) return {shape[0], shape[1], shape.count(2)};
    if (as<Program>(id)) {
      for (int k : step_of(id).operands) {
        if (shape_of(k).count() == count && holds_product(k)) return space_of(k);
      }
    }
    const int64_t rows = shape.rank() < 2 ? 1 : shape[shape.rank() - 2];
    return {count / (rows * last), rows, last};
  }

  bool fits(int id, const Space& space) const {
    if (as<Program>(id)) return true;
    const Space own = space_of(id);
    const bool has_any_rows = as<Product>(id) || !is_product(id);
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
    auto result = change(view);
    return std::move(result ? *result : change(dense(view)).value());
  }

  View expanded(const View& view, const Shape& shape) {
    return changed(view, [&](const View& each) { return each.expanded(shape); });
  }

  View transposed(const View& view, std::span<const int64_t> order) {
    return changed(view, [&](const View& each) { return each.transposed(order); });
  }

  MatrixTerm in_memory(const View& view, DType type, const Space& space) {
    Placement place = changed(view, [&](const View& each) { return each.placed(space); });
    return {MatrixTerm::Kind::memory, type, space.rows, space.columns, {}, std::move(place)};
  }

  const View& view_of(int id) {
    std::optional<View>& view = views_[id];
    if (view) return *view;
    if (id < first_step_) return view.emplace(values_[id]);
    if (is_view(id)) return view.emplace(moved(id));
    const View target = fresh(values_[id].type, shape_of(id));
    write(id, target);
    return view.emplace(target);
  }

  View moved(int id) {
    const TensorStep& step = *as<TensorStep>(id);
    const View& source = view_of(step_of(id).operands[0]);
    if (step.kind == StepKind::expand) return expanded(source, shape_of(id));
    if (step.kind == StepKind::transpose) return transposed(source, step.numbers);
    if (step.kind != StepKind::slice) return source.reshaped(shape_of(id));
    const int64_t first = clamped_bound(step.numbers[0], source.shape.back());
    return changed(source,
                   [&](const View& each) { return each.sliced(first, shape_of(id).back()); });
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
    if (!is_view(id)) {
      const Space space = space_of(id);
      const std::optional<Placement> place = target.placed(space);
      if (place)
        device_.compute(context_, computed(id, values_[id].type, space), space.batches, *place);
      return place.has_value();
    }
    const int source = step_of(id).operands[0];
    if (!is_pending(source) || is(id, StepKind::expand) || is(id, StepKind::slice)) return false;
    if (!is(id, StepKind::transpose))
      return write_through(source, target.reshaped(shape_of(source)));
    const std::vector<int64_t>& order = as<TensorStep>(id)->numbers;
    std::vector<int64_t> inverse(order.size());
    for (size_t d = 0; d < order.size(); ++d) inverse[order[d]] = int64_t(d);
    const std::optional<View> before = target.transposed(inverse);
    return before && write_through(source, *before);
  }

  // A value, broadcast to a shape that has the elements of the space.
  MatrixTerm operand(int id, DType type, const Shape& shape, const Space& space) {
    if (is_lazy(id) && shape_of(id).count() == shape.count() && fits(id, space)) {
      return computed(id, type, space);
    }
    return in_memory(expanded(view_of(id), shape), type, space);
  }

  MatrixTerm computed(int id, DType type, const Space& space) {
    const std::vector<int>& operands = step_of(id).operands;
    if (is_product(id)) return product(id, space);
    MatrixTerm term{MatrixTerm::Kind::program, type, space.rows, space.columns};
    term.operands.reserve(operands.size());
    if (as<Program>(id)) {
      term.program = runner_.executable(id - first_step_);
      const Program& program = term.program->program;
      term.type = program[program.outputs[0]].type;
      for (DType input : program.input_types) term.operands.push_back(zeros(input, space));
      for (const Instruction& input : program.instructions) {
        if (input.kind != Kind::input) continue;
        const int k = operands[input.number];
        MatrixTerm& slot = term.operands[input.number];
        if (shape_of(k).count() == 1) {
          slot.place.data = view_of(k).data;
        } else {
          slot = operand(k, input.type, shape_of(id), space);
        }
      }
      return term;
    }
    term.kind = is(id, StepKind::softmax) ? MatrixTerm::Kind::softmax : MatrixTerm::Kind::concat;
    for (int k : operands) {
      const Space part{space.batches, space.rows, shape_of(k).back()};
      if (part.columns > 0) term.operands.push_back(operand(k, type, shape_of(k), part));
    }
    return term;
  }

  MatrixTerm zeros(DType type, const Space& space) {
    char* data = static_cast<char*>(const_cast<void*>(device_.zeros()));
    return {MatrixTerm::Kind::memory, type, space.rows, space.columns, {}, {data}};
  }

  // A product widens its factors itself, so a step that only does that can be left out.
  std::pair<int, DType> factor(int id, DType type) const {
    if (!as<Program>(id) || !is_pending(id)) return {id, type};
    const Program& program = runner_.executable(id - first_step_)->program;
    const DType from = program[0].type;
    const bool only_widens = program.size() == 2 && program[0].kind == Kind::input &&
                             program[1].kind == Kind::cast && program[1].type == DType::f32 &&
                             (from == DType::f16 || from == DType::bf16);
    if (!only_widens) return {id, type};
    return {step_of(id).operands[program[0].number], from};
  }

  MatrixTerm product(int id, const Space& space) {
    const Product* plain = as<Product>(id);
    MatrixTerm term{MatrixTerm::Kind::product, DType::f32, space.rows, space.columns};
    term.arithmetic = plain ? plain->type : as<TensorStep>(id)->type;
    const auto [a, a_type] = factor(step_of(id).operands[0], term.arithmetic);
    const auto [b, b_type] = factor(step_of(id).operands[1], term.arithmetic);
    if (shape_of(a).count() == 0) return zeros(DType::f32, space);
    term.operands.reserve(2);
    if (is(id, StepKind::conv)) {
      const int64_t depth = shape_of(b).count(1);
      term.operands.push_back(in_memory(view_of(b), b_type, {1, space.rows, depth}));
      MatrixTerm windows =
          in_memory(dense(view_of(a)), a_type, {space.batches, 1, shape_of(a).count(1)});
      term.operands.push_back({MatrixTerm::Kind::windows,
                               a_type,
                               depth,
                               space.columns,
                               {},
                               windows.place,
                               window_of(*as<TensorStep>(id), shape_of(a), shape_of(b))});
      return term;
    }
    const int64_t depth = shape_of(a).back();
    Shape left = shape_of(id), right = plain ? Shape{depth, space.columns} : left;
    left.back() = right[right.size() - 2] = depth;
    term.operands.push_back(operand(a, a_type, left, {space.batches, space.rows, depth}));
    const Space right_space{plain ? 1 : space.batches, depth, space.columns};
    if (plain && plain->transpose_b) {
      constexpr int64_t kSwapped[] = {1, 0};
      term.operands.push_back(in_memory(transposed(view_of(b), kSwapped), b_type, right_space));
      return term;
    }
    // It is read again for each block of rows.
    if (holds_product(b)) view_of(b);
    term.operands.push_back(operand(b, b_type, right, right_space));
    return term;
  }

  const ChainRunner& runner_;
  Context& context_;
  Device& device_;
  std::span<const Tensor> values_;
  int first_step_;
  std::vector<std::optional<View>> views_;  // of the values that are in memory by now
  std::vector<int> readers_;
};

}  // namespace

void run_by_tiles(const ChainRunner& chain, Context& context, Device& device,
                  std::span<const Tensor> values, std::span<const Tensor> outputs) {
  TermBuilder builder(chain, context, device, values);
  for (size_t k = 0; k < outputs.size(); ++k) {
    builder.write_output(chain.chain().outputs[k], outputs[k]);
  }
}

}  // namespace ortweld
