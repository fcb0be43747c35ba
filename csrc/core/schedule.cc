#include "core/schedule.h"

#include <set>

namespace ortweld {
namespace {

constexpr int kUnused = -1;

// The selects' sides form a tree under scope 0. Each instruction goes to the deepest scope that
// holds all its uses.
class Scheduler {
 public:
  explicit Scheduler(const Program& program)
      : program_(program), scope_of_(program.size(), kUnused) {}

  Pass run(std::vector<int> results, int reduction) {
    for (int id : results) use(id, 0);
    for (int id = program_.size() - 1; id >= 0; --id) {
      if (scope_of_[id] != kUnused) place_operands(id);
    }
    pass_.reduction = reduction;
    pass_.results = std::move(results);
    for (int id = 0; id < program_.size(); ++id) {
      if (scope_of_[id] != kUnused) append(id);
    }
    return std::move(pass_);
  }

 private:
  struct Scope {
    int parent, select, side;
  };

  void use(int id, int scope) {
    int& home = scope_of_[id];
    if (home == kUnused) home = scope;
    // A parent is always numbered below its children.
    while (home != scope) {
      int& deeper = home > scope ? home : scope;
      deeper = scopes_[deeper].parent;
    }
  }

  // Loads need the elements in their places, which `branch` and `compact` do not keep.
  int outermost_rearranging_parent(int scope) const {
    int home = scope;
    for (; scope != 0; scope = scopes_[scope].parent) {
      const Strategy strategy = program_[scopes_[scope].select].strategy;
      if (strategy == Strategy::branch || strategy == Strategy::compact)
        home = scopes_[scope].parent;
    }
    return home;
  }

  void place_operands(int id) {
    const Instruction& instruction = program_[id];
    if (instruction.kind == Kind::input)
      scope_of_[id] = outermost_rearranging_parent(scope_of_[id]);
    const std::span<const int> operands = operands_in_pass(instruction);
    for (size_t k = 0; k < operands.size(); ++k) {
      const bool is_side = instruction.has_sides() && k > 0;
      if (is_side) scopes_.push_back({scope_of_[id], id, int(k) - 1});
      use(operands[k], is_side ? int(scopes_.size()) - 1 : scope_of_[id]);
    }
  }

  void append(int id) {
    const Instruction& instruction = program_[id];
    if (instruction.kind == Kind::input) pass_.inputs.push_back(instruction.number);
    if (instruction.has_sides()) {
      for (int k : {0, 1}) find_captures(pass_.sides[id][k], instruction.operands[k + 1]);
    }
    const Scope& scope = scopes_[scope_of_[id]];
    (scope_of_[id] == 0 ? pass_.steps : pass_.sides[scope.select][scope.side].steps).push_back(id);
  }

  void find_captures(Side& side, int result) {
    std::set<int> read{result};
    for (int id : side.steps) {
      if (program_[id].has_sides()) {
        read.insert(program_[id].operands[0]);
        for (const Side& inner : pass_.sides.at(id)) {
          read.insert(inner.captures.begin(), inner.captures.end());
        }
      } else {
        for (int operand : operands_in_pass(program_[id])) read.insert(operand);
      }
    }
    for (int id : side.steps) read.erase(id);
    side.captures.assign(read.begin(), read.end());
  }

  const Program& program_;
  std::vector<int> scope_of_;
  std::vector<Scope> scopes_{{0, 0, 0}};
  Pass pass_;
};

}  // namespace

std::span<const int> operands_in_pass(const Instruction& instruction) {
  return instruction.kind == Kind::reduce ? std::span<const int>() : instruction.operands;
}

std::vector<Pass> schedule(const Program& program) {
  std::vector<Pass> passes;
  for (int id = 0; id < program.size(); ++id) {
    if (program[id].kind == Kind::reduce) {
      passes.push_back(Scheduler(program).run(program[id].operands, id));
    }
  }
  passes.push_back(Scheduler(program).run(program.outputs, -1));
  return passes;
}

}  // namespace ortweld
