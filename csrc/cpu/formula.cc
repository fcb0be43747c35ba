#include "cpu/formula.h"

#include <algorithm>
#include <set>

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

// An instruction as one step. Its first operand is in the accumulator, and the rest in slots.
struct Operation {
  Action action;
  std::vector<int> operands;
};

std::optional<Operation> as_choice(std::span<const Term> terms, const Instruction& select) {
  const Instruction& test = terms[select.operands[0]].instruction;
  if (test.kind != Kind::apply || terms[test.operands[0]].instruction.type != DType::f32)
    return std::nullopt;
  const int a = test.operands.front(), b = test.operands.back();
  const int yes = select.operands[1], no = select.operands[2];
  if (test.opcode == Opcode::lt) return Operation{Action::keep_if_lt, {yes, a, b, no}};
  if (test.opcode == Opcode::gt) return Operation{Action::keep_if_lt, {yes, b, a, no}};
  if (test.opcode == Opcode::le) return Operation{Action::keep_if_le, {yes, a, b, no}};
  if (test.opcode == Opcode::ge) return Operation{Action::keep_if_le, {yes, b, a, no}};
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
  if (action == Action::add || action == Action::mul) return action;
  if (action == Action::sub) return Action::sub_from;
  if (action == Action::div) return Action::div_into;
  return std::nullopt;
}

class Writer {
 public:
  explicit Writer(const std::map<int, Operation>& operations) : operations_(operations) {
    for (const auto& [id, operation] : operations) {
      for (int operand : operation.operands) {
        ++reads_[operand];
        if (operations.contains(operand) || slots_.contains(operand)) continue;
        slots_[operand] = uint8_t(formula_.inputs.size());
        formula_.inputs.push_back(operand);
      }
    }
  }

  Formula write(int result) {
    accumulate(result);
    return std::move(formula_);
  }

 private:
  void accumulate(int id) {
    if (id == held_) return;
    if (slots_.contains(id)) {
      formula_.steps.push_back({Action::load, {slots_[id]}});
      held_ = id;
      return;
    }
    auto [action, operands] = operations_.at(id);
    const std::optional<Action> swapped = with_operands_swapped(action);
    if (swapped && slots_.contains(operands[0]) && operands[0] != held_) {
      action = *swapped;
      std::swap(operands[0], operands[1]);
    }
    Formula::Step step{action, {}};
    for (size_t k = 1; k < operands.size(); ++k) step.slots[k - 1] = slot_of(operands[k]);
    accumulate(operands[0]);
    formula_.steps.push_back(step);
    held_ = id;
    if (reads_[id] > 1) slot_of(id);
  }

  uint8_t slot_of(int id) {
    if (!slots_.contains(id)) accumulate(id);
    const auto [slot, is_new] = slots_.try_emplace(id, uint8_t(slots_.size()));
    if (is_new) formula_.steps.push_back({Action::store, {slot->second}});
    return slot->second;
  }

  const std::map<int, Operation>& operations_;
  Formula formula_;
  std::map<int, int> reads_;
  std::map<int, uint8_t> slots_;
  int held_ = -1;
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
    Formula& formula = formulas[end] = Writer(group.operations).write(end);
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
