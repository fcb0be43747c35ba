#include "passes/table_hoisting.h"

#include <algorithm>
#include <map>
#include <set>

namespace ortweld {
namespace {

// What writing an element to a table and gathering it again is taken to cost, in additions.
constexpr int kCostOfTable = 7;
// In place of the one gather that a value depends on.
constexpr int kUniform = -1, kMixed = -2;

std::vector<int> find_origins(const RowProgram& program) {
  std::vector<int> origins(program.size(), kUniform);
  for (int id = 0; id < program.size(); ++id) {
    const RowInstruction& row = program[id];
    int& origin = origins[id];
    if (row.kind == Kind::load && row.at.access == Access::indexed) {
      origin = id;
    } else if (row.kind == Kind::segment || row.kind == Kind::sample ||
               (row.kind == Kind::load && !row.is_shared())) {
      origin = kMixed;
    }
    for (int operand : row.operands) {
      if (origins[operand] == kUniform || origins[operand] == origin) continue;
      origin = origin == kUniform ? origins[operand] : kMixed;
    }
  }
  return origins;
}

std::set<int> with_operands(const RowProgram& program, std::set<int> ids) {
  for (int id = program.size() - 1; id >= 0; --id) {
    if (ids.contains(id)) ids.insert(program[id].operands.begin(), program[id].operands.end());
  }
  return ids;
}

// Whether it collects a row's interleaved components, which vectors could not load as they lie.
bool deinterleaves(const RowProgram& program, int id) {
  const auto is_strided = [&](int piece) {
    const RowInstruction& view = program[piece];
    return view.kind == Kind::view && view.size() > 1 && view.strides.back() > 1;
  };
  return program[id].kind == Kind::concat && std::ranges::any_of(program[id].operands, is_strided);
}

bool is_worth_hoisting(const RowProgram& program, std::span<const int> origins, int id) {
  if (deinterleaves(program, id)) return true;
  int64_t cost = 0;
  for (int step : with_operands(program, {id})) {
    if (origins[step] >= 0 && program[step].kind != Kind::view) cost += cost_of(program, step);
  }
  return cost > int64_t(kCostOfTable) * program[id].size();
}

// An input, and the size of the rows that it is read in.
using Table = std::pair<int, int>;

// The last values that are worth it, by the table that they come from.
std::map<Table, std::set<int>> choose(const RowProgram& program, std::span<const int> origins) {
  std::map<Table, std::set<int>> chosen;
  std::vector<bool> live(program.size());
  for (const Store& store : program.stores) live[store.value] = true;
  for (int id = program.size() - 1, count = 0; id >= 0 && count < kMaxOutputs; --id) {
    if (!live[id]) continue;
    if (origins[id] >= 0 && program[id].kind != Kind::view &&
        is_worth_hoisting(program, origins, id)) {
      const RowInstruction& load = program[origins[id]];
      chosen[{load.number, load.size()}].insert(id);
      ++count;
    } else {
      for (int operand : program[id].operands) live[operand] = true;
    }
  }
  return chosen;
}

// Only a cast's result is sure to be rounded: a float16 tensor may have come as float32.
DType stored_type(const RowInstruction& row) {
  return row.kind == Kind::cast ? row.type : wide_type(row.type);
}

RowProgram table_program(const RowProgram& program, const std::set<int>& results) {
  RowProgram table;
  std::map<int, int> new_ids;
  for (int id : with_operands(program, results)) {
    RowInstruction& row = table.instructions.emplace_back(program[id]);
    for (int& operand : row.operands) operand = new_ids.at(operand);
    if (row.at.access == Access::indexed) row.at = {};
    new_ids[id] = table.size() - 1;
    if (results.contains(id)) table.stores.push_back({new_ids[id], stored_type(row)});
  }
  return table;
}

}  // namespace

std::optional<HoistedProgram> hoist_to_tables(const RowProgram& program, int input_count) {
  const std::vector<int> origins = find_origins(program);
  HoistedProgram hoisted{{}, program};
  for (const auto& [table, results] : choose(program, origins)) {
    hoisted.tables.push_back(table_program(program, results));
    for (int id : results) {
      const Instruction load{
          .kind = Kind::load, .type = stored_type(program[id]), .number = input_count++};
      hoisted.rest.instructions[id] = {load, program[id].shape, program[origins[id]].at};
    }
  }
  if (hoisted.tables.empty()) return std::nullopt;
  return hoisted;
}

}  // namespace ortweld
