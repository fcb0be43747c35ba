#include "cpu/routine.h"

#include <algorithm>
#include <utility>

namespace ortweld::cpu {

BlockLoop arithmetic_loop(const Instruction& instruction, DType from) {
  const ElementwiseLoops& loops = simd().elementwise;
  const DType type = instruction.type;
  if (instruction.kind == Kind::apply) return loops.apply(instruction.opcode, wide_type(from));
  if (instruction.has_sides()) return loops.select(wide_type(type));
  const bool converts = wide_type(from) != type && (from != type || instruction.saturate);
  if (instruction.kind == Kind::cast && converts)
    return loops.cast(wide_type(from), type, instruction.saturate);
  return nullptr;
}

Routines::Routines(const Program& program, std::span<const Pass> passes,
                   const std::vector<bool>& is_scalar_input)
    : uniform_(program.size()), program_(program) {
  // Up to this cost, computing both sides of a select beats finding out that one can be skipped.
  constexpr int kCheapSides = 20;
  std::vector<int> side_costs(program.size());
  for (const Pass& pass : passes) {
    for (const auto& [select, sides] : pass.sides) {
      for (const Side& side : sides) {
        for (int id : side.steps) side_costs[select] += program[id].cost() + side_costs[id];
      }
    }
  }
  std::vector<Term> terms;
  for (int id = 0; id < program.size(); ++id) {
    const Instruction& instruction = program[id];
    const auto is_uniform = [&](int k) { return uniform_[k]; };
    uniform_[id] = instruction.kind == Kind::input
                       ? is_scalar_input[instruction.number]
                       : std::ranges::all_of(operands_in_pass(instruction), is_uniform);
    const bool skips =
        instruction.kind == Kind::select &&
        (instruction.strategy == Strategy::branch || instruction.strategy == Strategy::compact ||
         uniform_[instruction.operands[0]] || side_costs[id] > kCheapSides);
    terms.push_back({instruction, std::ranges::count(program.outputs, id) > 0,
                     uniform_[id] || skips, uniform_[id]});
  }
  formulas_ = find_formulas(terms);
  for (const auto& [id, formula] : formulas_)
    program_.instructions[id] = {Kind::apply, DType::f32, formula.inputs, Opcode::add};
  passes_ = schedule(program_);
  for (const Pass& pass : passes_) routines_.emplace_back(program_, pass, formulas_, uniform_);
}

Routine::Routine(const Program& source, const Pass& scheduled,
                 const std::map<int, Formula>& formulas, const std::vector<bool>& is_uniform)
    : program(source), pass(scheduled), values(source.size()), uniform(is_uniform) {
  std::vector<int> all_steps = pass.steps;
  for (const auto& [select, sides] : pass.sides) {
    for (const Side& side : sides)
      all_steps.insert(all_steps.end(), side.steps.begin(), side.steps.end());
  }
  std::ranges::sort(all_steps);
  int cost = 0;
  for (int id : all_steps) {
    const Instruction& instruction = program[id];
    choose_loop(id);
    if (formulas.contains(id)) values[id].formula = &formulas.at(id);
    cost += formulas.contains(id) ? formulas.at(id).cost : instruction.cost();
    if (!uniform[id]) continue;
    uniform_steps.push_back(id);
    values[id].buffer = acquire(values[id].size);
    if (instruction.kind == Kind::input) values[id].staging = acquire(2);
  }
  is_heavy = cost >= 12;
  for (size_t k = 0; pass.reduction < 0 && k < pass.results.size(); ++k) {
    const int id = pass.results[k];
    if (!uniform[id] && !is_narrow(program[id].type)) values[id].output = int(k);
  }
  assign_buffers(pass.steps, pass.results);
  const auto is_in_place = [&](int id) {
    const bool is_loaded = program[id].kind == Kind::input && !values[id].loop;
    return uniform[id] || is_loaded || (values[id].formula && values[id].output >= 0);
  };
  const auto is_computed = [&](int id) { return values[id].formula != nullptr; };
  streams = pass.reduction < 0 && pass.results.size() == 1 && is_computed(pass.results[0]) &&
            std::ranges::all_of(pass.steps, is_in_place);
  is_heavy &= !streams;
}

void Routine::choose_loop(int id) {
  const Instruction& instruction = program[id];
  Value& value = values[id];
  value.size = size_of(wide_type(instruction.type));
  if (instruction.kind == Kind::input) {
    value.loop = simd().elementwise.widen(instruction.type);
  } else if (!instruction.operands.empty()) {
    value.loop = arithmetic_loop(instruction, program[instruction.operands[0]].type);
  }
}

int Routine::acquire(int size) {
  std::vector<int>& free = free_buffers_[size];
  if (free.empty()) return std::exchange(workspace_bytes, workspace_bytes + size * kBlock);
  const int buffer = free.back();
  free.pop_back();
  return buffer;
}

// What a step reads from its own scope and those around it.
std::vector<int> Routine::reads(int id) const {
  const Instruction& instruction = program[id];
  const std::span<const int> operands = operands_in_pass(instruction);
  if (!instruction.has_sides()) return {operands.begin(), operands.end()};
  std::vector<int> ids{operands[0]};
  for (const Side& side : pass.sides.at(id)) {
    ids.insert(ids.end(), side.captures.begin(), side.captures.end());
  }
  return ids;
}

// Every buffer taken here is free again on return, but for those that `results` lie in.
void Routine::assign_buffers(const std::vector<int>& steps, std::span<const int> results) {
  const auto owner = [&](int id) {
    while (!values[id].loop && !operands_in_pass(program[id]).empty()) id = program[id].operands[0];
    return id;
  };
  std::map<int, int> last_reader;
  for (int id : steps) {
    for (int read : reads(id)) last_reader[owner(read)] = id;
  }
  for (int id : results) last_reader[owner(id)] = -1;
  const auto release_if_local = [&](int id, const std::vector<int>& scope) {
    if (!uniform[id] && std::ranges::binary_search(scope, id)) {
      free_buffers_[values[id].size].push_back(values[id].buffer);
    }
  };

  for (int id : steps) {
    if (uniform[id]) continue;
    const Instruction& instruction = program[id];
    if (owner(id) == id) values[id].buffer = acquire(values[id].size);
    if (instruction.kind == Kind::input && values[id].loop) {
      values[id].staging = acquire(2);
      free_buffers_[2].push_back(values[id].staging);
    }
    if (instruction.has_sides()) {
      std::vector<int> captures = reads(id);
      captures.erase(captures.begin());
      if (instruction.strategy != Strategy::compact) captures.clear();
      std::erase_if(captures, [&](int read) {
        return uniform[read] || !packed.try_emplace({id, read}).second;
      });
      for (int read : captures) packed[{id, read}] = acquire(values[read].size);
      const auto& sides = pass.sides.at(id);
      for (int k : {0, 1}) assign_buffers(sides[k].steps, {&instruction.operands[k + 1], 1});
      for (int k : {0, 1}) release_if_local(owner(instruction.operands[k + 1]), sides[k].steps);
      for (int read : captures) free_buffers_[values[read].size].push_back(packed[{id, read}]);
    }
    for (const auto& [read, reader] : last_reader) {
      if (reader == id) release_if_local(read, steps);
    }
  }
}

}  // namespace ortweld::cpu
