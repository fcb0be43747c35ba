// A row of shape [64,15] is often read as its 15 columns, each a slice with a step. A vector of one
// of those draws on eight windows, so one transposition for all of them costs far less.
#include <algorithm>
#include <map>

#include "cpu/interpreter/passes.h"

namespace ortweld::cpu {
namespace {

// The elements first, first + step, ... of a value.
struct Slice {
  int operand, step, count, first;

  auto operator<=>(const Slice&) const = default;

  bool is_interleaved_with(const Slice& later) const {
    const bool is_alike = operand == later.operand && step == later.step && count == later.count;
    return is_alike && later.first - first < step;
  }
};

std::optional<Slice> as_slice(const Value& value) {
  const Move* move = value.as<Move>();
  if (!move || value.operands.size() > 1 || value.is_uniform) return std::nullopt;
  if (value.type != DType::f32 || value.width < std::max(simd().formulas.lanes, 2))
    return std::nullopt;
  const int first = move->elements[0].index;
  const int step = move->elements[1].index - first;
  for (int k = 0; k < value.width; ++k) {
    if (move->elements[k].index != first + int64_t(k) * step) return std::nullopt;
  }
  return Slice{value.operands[0], step, value.width, first};
}

// Neighbouring slices, which one transposition serves.
struct Group {
  Slice lowest;
  std::vector<std::pair<int, int>> lines =
      {};  // each slice's value, and its offset from the lowest

  bool gains() const {
    // A transposition takes about as long as this many windows to each vector.
    constexpr int kBreakEven = 12;
    const int windows = ceil_div(std::min(lowest.step, 2 * simd().formulas.lanes), 2);
    return lines.size() > 2 && std::ssize(lines) * windows > kBreakEven;
  }
};

std::vector<Group> find_groups(const Graph& graph) {
  std::multimap<Slice, int> slices;
  for (int id = 0; id < graph.size(); ++id) {
    if (const std::optional<Slice> slice = as_slice(graph[id])) slices.emplace(*slice, id);
  }
  std::vector<Group> groups;
  for (const auto& [slice, id] : slices) {
    if (groups.empty() || !groups.back().lowest.is_interleaved_with(slice))
      groups.push_back({slice});
    groups.back().lines.emplace_back(id, slice.first - groups.back().lowest.first);
  }
  return groups;
}

}  // namespace

void deinterleave(Graph& graph) {
  if (simd().formulas.lanes == 0) return;
  for (const Group& group : find_groups(graph)) {
    if (!group.gains()) continue;
    const auto [operand, step, count, first] = group.lowest;
    const int lines = group.lines.back().second + 1;
    const Deinterleave operation{first, lines, step};
    const int transposed = graph.add({operation, DType::f32, lines * count, {operand}});
    for (const auto& [id, line] : group.lines) {
      graph[id].operands = {transposed};
      for (int k = 0; k < count; ++k) graph[id].as<Move>()->elements[k].index = line * count + k;
    }
  }
}

}  // namespace ortweld::cpu
