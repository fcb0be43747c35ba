#include "cpu/formula.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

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

// A select is a `keep` of its sides, and then the two values that its test compares.
struct Operation {
  Action action;
  std::vector<int> operands;
  std::optional<Action> test = {};
};

std::optional<Operation> as_choice(std::span<const Term> terms, const Instruction& select) {
  const Instruction& test = terms[select.operands[0]].instruction;
  if (test.kind != Kind::apply || terms[test.operands[0]].instruction.type != DType::f32)
    return std::nullopt;
  const std::vector<int> operands{select.operands[1], select.operands[2], test.operands.front(),
                                  test.operands.back()};
  if (test.opcode == Opcode::lt) return Operation{Action::keep, operands, Action::lt};
  if (test.opcode == Opcode::le) return Operation{Action::keep, operands, Action::le};
  if (test.opcode == Opcode::gt) return Operation{Action::keep, operands, Action::gt};
  if (test.opcode == Opcode::ge) return Operation{Action::keep, operands, Action::ge};
  return std::nullopt;
}

std::optional<Operation> as_operation(std::span<const Term> terms, int id) {
  const Instruction& instruction = terms[id].instruction;
  if (terms[id].is_barred || instruction.type != DType::f32) return std::nullopt;
  if (instruction.kind == Kind::select) return as_choice(terms, instruction);
  const auto action =
      instruction.kind == Kind::apply ? action_of(instruction.opcode) : std::nullopt;
  if (!action) return std::nullopt;
  return Operation{*action, instruction.operands};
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

// Orders the operations depth first, and gives their values registers. When none is free, the value
// that is read again last goes to a slot.
class Writer {
 public:
  Writer(std::span<const Term> terms, const std::map<int, Operation>& operations)
      : terms_(terms), operations_(operations) {}

  Formula write(int result) {
    visit(result);
    for (int id : formula_.inputs) {
      formula_.scalars |= uint32_t(terms_[id].is_scalar) << slots_.size();
      slots_.emplace(id, slots_.size());
    }
    const uint8_t out = uint8_t(slots_.size());
    for (; now_ < lines_.size(); ++now_) write(lines_[now_]);
    store(*register_of(result), out);
    return std::move(formula_);
  }

 private:
  static constexpr int kNone = -1;

  // result = action(left, right). A unary action has no left, and a comparison no result.
  struct Line {
    Action action;
    int result, left, right;
  };

  void visit(int id) {
    if (!visited_.insert(id).second) return;
    if (!operations_.contains(id)) return formula_.inputs.push_back(id);
    const auto& [action, operands, test] = operations_.at(id);
    for (int operand : operands) visit(operand);
    if (test) lines_.push_back({*test, kNone, operands[2], operands[3]});
    const bool is_unary = operands.size() == 1;
    lines_.push_back({action, id, is_unary ? kNone : operands[0], operands[is_unary ? 0 : 1]});
  }

  void write(Line line) {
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
    if (distance(id) < lines_.size() && slots_.emplace(id, slots_.size() + 1).second)
      store(target, slots_[id]);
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
    const int operand = terms_[id].is_scalar ? Formula::kScalar : Formula::kSlot;
    formula_.steps.push_back({Formula::code_of(action, target, operand), slots_.at(id)});
  }

  void store(int source, uint8_t slot) {
    formula_.steps.push_back({Formula::code_of(Action::store, source, Formula::kSlot), slot});
  }

  std::span<const Term> terms_;
  const std::map<int, Operation>& operations_;
  std::set<int> visited_;
  std::vector<Line> lines_;
  size_t now_ = 0;
  std::array<int, Formula::kRegisters> held_{kNone, kNone, kNone};
  std::map<int, uint8_t> slots_;
  Formula formula_;
};

}  // namespace

std::map<int, Formula> find_formulas(std::span<const Term> terms) {
  if (simd().formula == nullptr) return {};
  struct Group {
    std::map<int, Operation> operations;
    std::set<int> values;  // each may need a slot
  };
  // Going backwards, a value joins the one group that reads it, or else ends a group.
  constexpr int kOutside = -1;
  std::map<int, Group> groups;
  std::vector<std::set<int>> readers(terms.size());
  for (int id = int(terms.size()) - 1; id >= 0; --id) {
    if (terms[id].is_result) readers[id].insert(kOutside);
    if (readers[id].empty()) continue;
    const std::optional<Operation> operation = as_operation(terms, id);
    if (!operation) {
      for (int operand : terms[id].instruction.operands) readers[operand].insert(kOutside);
      continue;
    }
    int end = readers[id].size() == 1 ? *readers[id].begin() : kOutside;
    if (end == kOutside || groups[end].values.size() + 4 > Formula::kMaxSlots) end = id;
    groups[end].operations.emplace(id, *operation);
    for (int operand : operation->operands) {
      groups[end].values.insert(operand);
      readers[operand].insert(end);
    }
  }
  std::map<int, Formula> formulas;
  for (const auto& [end, group] : groups) {
    // A lone opcode has a loop of its own.
    if (group.operations.size() == 1 && terms[end].instruction.kind != Kind::select) continue;
    Formula& formula = formulas[end] = Writer(terms, group.operations).write(end);
    for (const auto& [id, operation] : group.operations)
      formula.cost += terms[id].instruction.cost();
  }
  return formulas;
}

void evaluate(const Formula& formula, const char* const* registers, char* out, int n) {
  const float* inputs[Formula::kMaxSlots];
  for (size_t k = 0; k < formula.inputs.size(); ++k)
    inputs[k] = reinterpret_cast<const float*>(registers[formula.inputs[k]]);
  simd().formula(formula, {inputs, formula.inputs.size()}, reinterpret_cast<float*>(out), n);
}

}  // namespace ortweld::cpu
