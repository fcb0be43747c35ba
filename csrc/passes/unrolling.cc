#include "passes/unrolling.h"

#include <algorithm>
#include <map>
#include <set>

#include "ir/builder.h"
#include "passes/flat_kernel.h"
#include "passes/layout.h"

namespace ortweld::passes {
namespace {

bool is_short(const ir::Type& type) {
  if (type.rank() == 0) return true;
  const ir::Size& last = type.sizes.back();
  return last.is_number() && last.factor > 0 && last.factor <= kMaxUnrolled;
}

bool is_short_reduction(const ir::Program& program, int id) {
  const ir::Instruction& reduce = program[id];
  return reduce.kind == ir::Kind::reduce && reduce.axes[0] == reduce.type.rank() - 1 &&
         is_floating(reduce.type.element) && is_short(program[reduce.operands[0]].type);
}

// One of these may need a selection's only product.
bool has_long_sums(const ir::Program& program) {
  for (int id = 0; id < program.size(); ++id) {
    if (program[id].kind == ir::Kind::dot) return true;
    if (program[id].kind == ir::Kind::reduce && !is_short_reduction(program, id)) return true;
  }
  return false;
}

class Unroller {
 public:
  Unroller(const ir::Program& program, Memory& memory) : program_(program), memory_(memory) {}

  Kernel unroll(int id, int tensor, DType type) {
    const int result = builder_.cast(lower(id, kWhole), type);
    return {.code = flat_kernel(builder_.finish({result})).value(),
            .inputs = inputs_,
            .results = {tensor}};
  }

  UnrolledScores unroll_scores(int id, ShortDistances distances) {
    takes_dot_ = true;
    takes_short_dot_ = distances == ShortDistances::as_product && !has_long_sums(program_);
    std::optional<Program> code = flat_kernel(builder_.finish({lower(id, kWhole)}));
    require(code.has_value(), "a selection's scores have more than ", kMaxInstructions,
            " instructions or ", kMaxInputs, " inputs");
    return {std::move(*code), std::move(inputs_), dot_};
  }

 private:
  static constexpr int64_t kWhole = -1;

  int lower(int id, int64_t column) {
    const ir::Sizes& sizes = program_[id].type.sizes;
    if (sizes.empty() || sizes.back() == 1) column = kWhole;
    const std::tuple key{id, column, dropped_axes_};
    if (const auto known = steps_.find(key); known != steps_.end()) return known->second;
    const int step = compute(id, column);
    steps_[key] = step;
    return step;
  }

  int compute(int id, int64_t column) {
    ir::Instruction step = program_[id];
    if (const int source = without_reshapes(program_, id);
        program_[source].kind == ir::Kind::constant) {
      return builder_.reshape(builder_.add(program_[source]), kept_sizes(step.type.sizes));
    }
    const bool is_here = !memory_.is_stored(id);
    if (is_here && is_short_reduction(program_, id)) {
      const bool is_dot = takes_short_dot_ && !dot_ && as_dot(step);
      if (!is_dot) return reduce(step);
    }
    // Such a reshape only names sizes.
    if (is_here && step.kind == ir::Kind::reshape && program_[step.operands[0]].type == step.type)
      return lower(step.operands[0], column);
    if (is_here && column == kWhole && drops_last_axis(step)) {
      ++dropped_axes_;
      const int value = lower(step.operands[0], kWhole);
      --dropped_axes_;
      return value;
    }
    if (takes_dot_ && !dot_ && column == kWhole && (dot_ = as_dot(step))) {
      dot_->input = int(inputs_.size());
      inputs_.push_back({Buffer::kShapeOnly, DType::f32, 0, step.type.sizes});
      return builder_.input({DType::f32});
    }
    if (!is_here || !step.is_elementwise()) {
      inputs_.push_back(column == kWhole ? memory_.buffer_of(id) : memory_.column_of(id, column));
      inputs_.back().shape = kept_sizes(inputs_.back().shape);
      return builder_.input({inputs_.back().type});
    }
    step.type = {step.type.element};
    for (int& operand : step.operands) operand = lower(operand, column);
    // One side may have come as float32 in place of float16.
    if (step.kind == ir::Kind::select && is_narrow(step.type.element)) {
      step.type.element = DType::f32;
      for (int k : {1, 2}) step.operands[k] = builder_.cast(step.operands[k], DType::f32);
    }
    return builder_.add(step);
  }

  std::optional<UnrolledScores::Dot> as_dot(const ir::Instruction& step) const {
    if (step.kind == ir::Kind::dot && !step.is_grouped_dot() && dropped_axes_ == 0)
      return UnrolledScores::Dot{step.operands[0], step.operands[1], false};
    const bool sums_last = step.kind == ir::Kind::reduce && step.fold == Fold::sum &&
                           step.axes[0] == step.type.rank() - 1;
    if (!sums_last || dropped_axes_ != 1 || step.type.element != DType::f32) return std::nullopt;
    const auto applies = [](const ir::Instruction& value, Opcode opcode) {
      return value.kind == ir::Kind::apply && value.opcode == opcode;
    };
    const ir::Instruction& square = program_[step.operands[0]];
    if (!applies(square, Opcode::mul) || square.operands[0] != square.operands[1])
      return std::nullopt;
    const ir::Instruction& difference = program_[square.operands[0]];
    if (!applies(difference, Opcode::sub)) return std::nullopt;
    for (int side : {0, 1}) {
      const ir::Sizes& left = program_[difference.operands[side]].type.sizes;
      const ir::Sizes& right = program_[difference.operands[1 - side]].type.sizes;
      if (left.size() < 2 || right.size() < 2 || left.back() != right.back()) continue;
      if (left.end()[-2] == 1 && (right.size() == 2 || right.end()[-3] == 1))
        return UnrolledScores::Dot{difference.operands[side], difference.operands[1 - side], true};
    }
    return std::nullopt;
  }

  // As after a reduction that keeps no axis.
  bool drops_last_axis(const ir::Instruction& step) const {
    if (step.kind != ir::Kind::reshape) return false;
    ir::Sizes padded = step.type.sizes;
    padded.push_back(1);
    return program_[step.operands[0]].type.sizes == padded;
  }

  ir::Sizes kept_sizes(ir::Sizes sizes) const {
    sizes.resize(std::max(std::ssize(sizes) - dropped_axes_, std::ptrdiff_t(0)));
    return sizes;
  }

  int reduce(const ir::Instruction& reduce) {
    const int operand = reduce.operands[0];
    const int64_t length = program_[operand].type.sizes.back().factor;
    Opcode combine = Opcode::add;
    if (reduce.fold == Fold::max) combine = Opcode::max;
    if (reduce.fold == Fold::min) combine = Opcode::min;
    int total = lower(operand, 0);
    for (int64_t column = 1; column < length; ++column) {
      total = builder_.apply(combine, {total, lower(operand, column)});
    }
    if (reduce.fold != Fold::mean) return total;
    return builder_.apply(Opcode::div,
                          {total, builder_.constant(reduce.type.element, double(length))});
  }

  const ir::Program& program_;
  Memory& memory_;
  ir::Builder builder_;
  std::vector<Buffer> inputs_;
  std::map<std::tuple<int, int64_t, int>, int> steps_;
  int dropped_axes_ = 0;  // the last axes of what is being lowered, which the result does not have
  bool takes_dot_ = false, takes_short_dot_ = false;
  std::optional<UnrolledScores::Dot> dot_;
};

}  // namespace

bool prefers_flat_kernel(const ir::Program& program, int id) {
  const auto is_input = [&](int k) { return program[without_reshapes(program, k)].is_input(); };
  if (!program[id].is_elementwise() && !is_short_reduction(program, id)) return false;
  std::set<int> values{id};
  int64_t copies = 1, steps = 0, inputs = 0;
  for (int k = id; k >= 0; --k) {
    if (!values.contains(k)) continue;
    const ir::Instruction& value = program[k];
    steps += 3;  // with a select's casts, or a reduction's own steps
    inputs += is_input(k);
    if (is_input(k) || program[without_reshapes(program, k)].kind == ir::Kind::constant) continue;
    if (is_short_reduction(program, k)) {
      copies = std::max(copies, 1 + program[value.operands[0]].type.sizes.back().factor);
    } else if (!value.is_elementwise()) {
      return false;
    }
    values.insert(value.operands.begin(), value.operands.end());
  }
  const bool fits = copies * steps <= kMaxInstructions && copies * inputs <= kMaxInputs;
  const ir::Size positions = choose_positions(program, id, is_input);
  const bool is_scalar = positions == ir::product(program[id].type.sizes) && copies == 1;
  return fits && (is_scalar || !fits_rows(program, id, positions, is_input));
}

Kernel unrolled_kernel(const ir::Program& program, Memory& memory, int id, int tensor, DType type) {
  return Unroller(program, memory).unroll(id, tensor, type);
}

UnrolledScores unrolled_scores(const ir::Program& program, Memory& memory, int id,
                               ShortDistances distances) {
  return Unroller(program, memory).unroll_scores(id, distances);
}

}  // namespace ortweld::passes
