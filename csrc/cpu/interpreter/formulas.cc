// Runs of float32 arithmetic that stay in vector registers. A loop for each instruction stores
// every value and loads it again, which costs more than cheap arithmetic does.
#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <utility>

#include "cpu/interpreter/passes.h"

namespace ortweld::cpu {
namespace {

using Action = Formula::Action;

std::optional<Action> action_of(Opcode opcode) {
  switch (opcode) {
#define X(name)      \
  case Opcode::name: \
    return Action::name;
    ORTWELD_FORMULA_OPCODES(X)
#undef X
    default:
      return std::nullopt;
  }
}

bool is_function(Action action) { return action == Action::exp || action == Action::sigmoid; }

// A select is a `keep` of its sides, and then the two values that its test compares.
struct Expression {
  Action action;
  std::vector<int> operands;
  std::optional<Action> test = {};
};

std::optional<Expression> as_choice(const Graph& graph, const Value& select) {
  const Value& test = graph[select.operands[0]];
  if (!test.as<Apply>() || graph[test.operands[0]].type != DType::f32) return std::nullopt;
  const std::vector<int> operands{select.operands[1], select.operands[2], test.operands.front(),
                                  test.operands.back()};
  const Opcode opcode = test.as<Apply>()->opcode;
  if (opcode == Opcode::lt) return Expression{Action::keep, operands, Action::lt};
  if (opcode == Opcode::le) return Expression{Action::keep, operands, Action::le};
  if (opcode == Opcode::gt) return Expression{Action::keep, operands, Action::gt};
  if (opcode == Opcode::ge) return Expression{Action::keep, operands, Action::ge};
  if (opcode == Opcode::is_nan) return Expression{Action::keep, operands, Action::unordered};
  return std::nullopt;
}

// A formula's last store drops the lower halves of a result in bf16.
std::optional<Expression> as_conversion(const Graph& graph, const Value& value) {
  const Convert& convert = *value.as<Convert>();
  const DType from = graph[value.operands[0]].type;
  if (from == DType::bf16) return Expression{Action::widen, value.operands};
  if (from != DType::f32 || convert.to != DType::bf16) return std::nullopt;
  const bool rounds = value.type == DType::f32 || convert.loop == simd().blocks.narrow_to_bf16;
  return Expression{rounds ? Action::round : Action::load, value.operands};
}

// Whether it repeats a float32 constant that is not NaN.
bool is_number(const Graph& graph, int id) {
  while (graph[id].as<Move>() && graph[id].operands.size() == 1) id = graph[id].operands[0];
  const Constant* constant = graph[id].as<Constant>();
  return constant && !std::isnan(bit_cast<float>(uint32_t(constant->bits)));
}

std::optional<Expression> as_expression(const Graph& graph, const Value& value) {
  if (value.is_uniform) return std::nullopt;
  if (value.as<Convert>()) return as_conversion(graph, value);
  if (value.type != DType::f32) return std::nullopt;
  if (const Select* select = value.as<Select>())
    return select->must_skip ? std::nullopt : as_choice(graph, value);
  const auto action = value.as<Apply>() ? action_of(value.as<Apply>()->opcode) : std::nullopt;
  if (!action || (is_function(*action) && simd().formulas.lanes < 16)) return std::nullopt;
  if (is_number(graph, value.operands.back())) {
    if (action == Action::max) return Expression{Action::at_least, value.operands};
    if (action == Action::min) return Expression{Action::at_most, value.operands};
  }
  return Expression{*action, value.operands};
}

// A view that a formula reads where its elements lie, with no copy.
const Shuffle* as_strided(const Value& value) {
  const Move* move = value.as<Move>();
  if (!move || !move->shuffle || move->shuffle->form == Shuffle::Form::merge) return nullptr;
  return &*move->shuffle;
}

std::optional<Action> with_operands_swapped(Action action) {
  using enum Action;
  constexpr std::pair<Action, Action> kPairs[] = {{add, add},      {mul, mul},      {sub, sub_from},
                                                  {div, div_into}, {keep, replace}, {lt, gt},
                                                  {gt, lt},        {le, ge},        {ge, le}};
  for (const auto& [given, swapped] : kPairs) {
    if (given == action) return swapped;
  }
  return std::nullopt;
}

// Orders the expressions depth first, and gives their values registers. When none is free, the
// value that is read again last goes to a slot.
class FormulaWriter {
 public:
  FormulaWriter(const Graph& graph, const std::map<int, Expression>& expressions)
      : graph_(graph), expressions_(expressions) {}

  Value write(int result) {
    visit(result);
    std::vector<int> operands;
    for (int id : inputs_) {
      const Shuffle* shuffle = as_strided(graph_[id]);
      (shuffle ? strided_slots_ : slots_)[id] = uint8_t(formula_.slots++);
      operands.push_back(shuffle ? graph_[id].operands[0] : id);
      formula_.inputs.push_back({graph_.is_scalar(id), graph_[id].type == DType::bf16,
                                 shuffle ? std::optional(*shuffle) : std::nullopt});
    }
    const uint8_t out = uint8_t(formula_.slots++);
    for (; now_ < lines_.size(); ++now_) write(lines_[now_]);
    const DType type = graph_[result].type;
    formula_.has_narrow_result = type == DType::bf16;
    store(formula_.has_narrow_result ? Action::finish_narrow : Action::finish, *register_of(result),
          out);
    int cost = 0;
    for (const auto& [id, expression] : expressions_) {
      cost += graph_[id].cost;
      formula_.has_functions |= is_function(expression.action);
    }
    return {std::move(formula_), type, graph_[result].width, std::move(operands), cost};
  }

 private:
  static constexpr int kNone = -1;

  // result = action(left, right). A unary action has no left, a comparison no result, and the load
  // of a strided input no operands.
  struct Line {
    Action action;
    int result, left, right;
  };

  void visit(int id) {
    if (!visited_.insert(id).second) return;
    if (!expressions_.contains(id)) {
      inputs_.push_back(id);
      if (as_strided(graph_[id])) lines_.push_back({Action::load, id, kNone, kNone});
      return;
    }
    const auto& [action, operands, test] = expressions_.at(id);
    for (int operand : operands) visit(operand);
    if (test) lines_.push_back({*test, kNone, operands[2], operands[3]});
    const bool is_unary = operands.size() == 1;
    lines_.push_back({action, id, is_unary ? kNone : operands[0], operands[is_unary ? 0 : 1]});
  }

  void load_strided(const Line& line) {
    const int target = free_register(line);
    const Shuffle::Form form = as_strided(graph_[line.result])->form;
    formula_.steps.push_back({Formula::code_of(form, target), strided_slots_.at(line.result)});
    held_[target] = line.result;
  }

  void write(Line line) {
    if (line.right == kNone) return load_strided(line);
    const bool overwrites = line.result != kNone;
    const auto can_be_target = [&](int id) {
      return register_of(id) && (!overwrites || next_read(id) == lines_.size());
    };
    const std::optional<Action> swapped = with_operands_swapped(line.action);
    if (swapped && !can_be_target(line.left) && can_be_target(line.right))
      line = {*swapped, line.result, line.right, line.left};
    const int first = line.left == kNone ? line.right : line.left;
    const bool is_in_place = can_be_target(first);
    const int target = is_in_place ? *register_of(first) : free_register(line);
    if (!is_in_place && line.left != kNone) emit(Action::load, target, line.left);
    emit(line.action, target, line.right);
    held_[target] = overwrites ? line.result : line.left;
  }

  int free_register(const Line& line) {
    const auto distance = [&](int id) {
      if (id == kNone) return lines_.size();
      return id == line.left || id == line.right ? now_ : next_read(id);
    };
    const int target = int(std::ranges::max_element(held_, {}, distance) - held_.begin());
    const int id = std::exchange(held_[target], kNone);
    if (distance(id) < lines_.size() && !slots_.contains(id)) {
      slots_[id] = uint8_t(formula_.slots++);
      store(Action::store, target, slots_[id]);
    }
    return target;
  }

  size_t next_read(int id) const {
    size_t k = now_ + 1;
    while (k < lines_.size() && lines_[k].left != id && lines_[k].right != id) ++k;
    return k;
  }

  std::optional<int> register_of(int id) const {
    const auto found = std::ranges::find(held_, id);
    if (found == held_.end()) return std::nullopt;
    return int(found - held_.begin());
  }

  void emit(Action action, int target, int id) {
    if (const std::optional<int> held = register_of(id))
      return formula_.steps.push_back({Formula::code_of(action, target, *held), 0});
    const int operand = graph_.is_scalar(id) ? Formula::kScalar : Formula::kSlot;
    formula_.steps.push_back({Formula::code_of(action, target, operand), slots_.at(id)});
  }

  void store(Action action, int source, uint8_t slot) {
    formula_.steps.push_back({Formula::code_of(action, source, Formula::kSlot), slot});
  }

  const Graph& graph_;
  const std::map<int, Expression>& expressions_;
  std::set<int> visited_;
  std::vector<int> inputs_;
  std::vector<Line> lines_;
  size_t now_ = 0;
  std::array<int, Formula::kRegisters> held_{kNone, kNone, kNone};
  std::map<int, uint8_t> slots_, strided_slots_;
  Formula formula_;
};

}  // namespace

void form_formulas(Graph& graph) {
  if (simd().formulas.lanes == 0) return;
  struct Group {
    std::map<int, Expression> expressions;
    std::set<int> values;  // each may need a slot,
    size_t strided = 0;    // and these a second one
  };
  // Going backwards, a value joins the one group that reads it, or else ends a group.
  constexpr int kOutside = -1;
  constexpr size_t kMostSlotsOfExpression = 8;
  std::map<int, Group> groups;
  std::vector<std::set<int>> readers(graph.size());
  for (int id : graph.results) readers[id].insert(kOutside);
  for (int id = graph.size() - 1; id >= 0; --id) {
    if (readers[id].empty()) continue;
    const std::optional<Expression> expression = as_expression(graph, graph[id]);
    if (!expression) {
      for (int operand : graph[id].operands) readers[operand].insert(kOutside);
      continue;
    }
    int end = readers[id].size() == 1 ? *readers[id].begin() : kOutside;
    if (end == kOutside || graph[id].type != DType::f32 ||
        groups[end].values.size() + groups[end].strided + kMostSlotsOfExpression >
            Formula::kMaxSlots)
      end = id;
    Group& group = groups[end];
    group.expressions.emplace(id, *expression);
    for (int operand : expression->operands) {
      if (group.values.insert(operand).second && as_strided(graph[operand])) ++group.strided;
      readers[operand].insert(end);
    }
  }
  for (const auto& [end, group] : groups) {
    // A lone opcode or conversion on dense operands has a loop of its own.
    const auto is_scalar = [&](int id) { return graph.is_scalar(id); };
    const bool is_dense = group.strided == 0 && std::ranges::none_of(group.values, is_scalar);
    if (group.expressions.size() == 1 && is_dense && !graph[end].as<Select>()) continue;
    graph[end] = FormulaWriter(graph, group.expressions).write(end);
  }
}

}  // namespace ortweld::cpu
