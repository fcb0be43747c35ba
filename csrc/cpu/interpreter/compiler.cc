#include <algorithm>
#include <bit>

#include "cpu/interpreter/passes.h"

namespace ortweld::cpu {
namespace {

void form_dots(Graph& graph) {
  for (Value& value : graph.values) {
    const Reduce* sum = value.as<Reduce>();
    if (!sum || sum->fold != Fold::sum || value.type != DType::f32 || value.is_uniform) continue;
    if (sum->around.inner != 1 || sum->around.length < kSumLanes) continue;
    const Value& product = graph[value.operands[0]];
    if (!product.as<Apply>() || product.as<Apply>()->opcode != Opcode::mul) continue;
    value = {Dot{sum->around}, value.type, value.width, product.operands, value.cost};
  }
}

void leave_factors_in_tables(Graph& graph) {
  std::vector<bool> is_needed_dense(graph.size());
  for (const Value& value : graph.values) {
    if (value.as<Dot>()) continue;
    for (int operand : value.operands) is_needed_dense[operand] = true;
  }
  for (int id = 0; id < graph.size(); ++id) {
    if (Load* load = graph[id].as<Load>())
      load->stays_in_table = !is_needed_dense[id] && !graph[id].is_uniform && load->columns.empty();
  }
}

constexpr int64_t kMostRows = 256;

int choose_tile(const Graph& graph) {
  // A few buffers of kMostElements fit in L1. But steps on narrow values take longer to start than
  // to run, so the average step gets kLeastMean. A power of two rows fills whole vectors.
  constexpr int64_t kMostElements = 2047, kLeastMean = 1024;
  int64_t widest = 1;
  int64_t steps = 0;
  int64_t elements = 1;
  int product_rows = 0;
  for (const Value& value : graph.values) {
    if (value.is_uniform || (value.as<Load>() && value.as<Load>()->stays_in_table)) continue;
    widest = std::max<int64_t>(widest, value.width);
    ++steps;
    elements += value.width;
    if (const MatMul* product = value.as<MatMul>())
      product_rows =
          std::max(product_rows, product->microkernel ? MatMul::kBlockRows : kProductRows);
  }
  const int64_t rows = std::max(kMostElements / widest, kLeastMean * steps / elements);
  const int tile = std::bit_floor(unsigned(std::clamp<int64_t>(rows, 1, kMostRows)));
  // Each part of a matrix should serve many rows while it is in L1.
  return product_rows > 0 ? int(round_up(2 * tile, product_rows)) : tile;
}

int64_t cost_of_steps(const Graph& graph, const Pass& pass, std::span<const int> steps) {
  int64_t cost = 0;
  for (int id : steps) {
    if (!graph[id].is_uniform) cost += int64_t(graph[id].cost) * graph[id].width;
    if (!pass.sides.contains(id)) continue;
    for (const Side& side : pass.sides.at(id)) cost += cost_of_steps(graph, pass, side.steps);
  }
  return cost;
}

void mark_selects_that_must_skip(Graph& graph) {
  // Up to this cost, computing both sides of a select beats finding out that one can be skipped.
  constexpr int kCheapSides = 20;
  const Pass pass = schedule(graph);
  for (const auto& [id, sides] : pass.sides) {
    Select& select = *graph[id].as<Select>();
    int64_t cost = 0;
    for (const Side& side : sides) cost += cost_of_steps(graph, pass, side.steps);
    select.must_skip = select.strategy == Strategy::branch ||
                       select.strategy == Strategy::compact ||
                       graph[graph[id].operands[0]].is_uniform || cost > kCheapSides;
  }
}

void order_steps(Bytecode& code) {
  Graph& graph = code.graph;
  const Pass pass = schedule(graph);
  const auto is_uniform = [&](int id) { return graph[id].is_uniform; };
  for (int id = 0; id < graph.size(); ++id) {
    if (is_uniform(id)) code.uniform_steps.push_back(id);
  }
  code.steps = pass.steps;
  std::erase_if(code.steps, is_uniform);
  for (auto [id, sides] : pass.sides) {
    for (Side& side : sides) {
      std::erase_if(side.steps, is_uniform);
      std::erase_if(side.captures, is_uniform);
    }
    graph[id].as<Select>()->sides = std::move(sides);
  }
  code.cost = cost_of_steps(graph, pass, pass.steps);
}

// A shuffle is planned for a whole tile, and a formula takes over those that it can read by.
Bytecode assemble(Graph graph, int tile) {
  plan_moves(graph, tile);
  mark_selects_that_must_skip(graph);
  form_formulas(graph);
  Bytecode code{remove_dead_values(std::move(graph)), tile};
  order_steps(code);
  allocate_buffers(code);
  return code;
}

bool is_one_formula(const Bytecode& code) {
  int formulas = 0;
  for (int id : code.steps) {
    const Value& value = code.graph[id];
    if (value.as<Load>() || value.as<Output>()) continue;
    if (!value.as<Formula>()) return false;
    ++formulas;
  }
  return formulas == 1;
}

// A lone formula has no values in between to keep in L1. So it can take a longer tile, which makes
// light of starting each step.
std::optional<int> longer_tile(const Bytecode& code) {
  constexpr int kMostElements = 4096;
  if (!is_one_formula(code)) return std::nullopt;
  int widest = 1;
  for (int id : code.steps) widest = std::max(widest, code.graph[id].width);
  const int tile = std::bit_floor(unsigned(lesser<int64_t>(kMostElements / widest, kMostRows)));
  return tile > code.tile ? std::optional(tile) : std::nullopt;
}

}  // namespace

Pass schedule(const Graph& graph) {
  std::vector<Dependence> values;
  for (const Value& value : graph.values) {
    Dependence& dependence = values.emplace_back(Dependence{value.operands});
    if (value.is_uniform) continue;
    if (const Load* load = value.as<Load>()) dependence.input = load->source;
    if (const Select* select = value.as<Select>()) dependence.strategy = select->strategy;
  }
  return schedule(values, graph.results);
}

Graph remove_dead_values(Graph graph) {
  constexpr int kUnseen = -2, kOpen = -1;
  Graph live;
  std::vector<int> new_ids(graph.size(), kUnseen);
  std::vector<int> stack(graph.results.rbegin(), graph.results.rend());
  while (!stack.empty()) {
    const int id = stack.back();
    std::vector<int>& operands = graph[id].operands;
    if (new_ids[id] == kUnseen) {
      new_ids[id] = kOpen;
      stack.insert(stack.end(), operands.rbegin(), operands.rend());
      continue;
    }
    stack.pop_back();
    if (new_ids[id] != kOpen) continue;
    for (int& operand : operands) operand = new_ids[operand];
    new_ids[id] = live.add(std::move(graph[id]));
  }
  for (int id : graph.results) live.results.push_back(new_ids[id]);
  return live;
}

Bytecode compile(Graph graph, std::optional<int> given_tile) {
  form_dots(graph);
  graph = remove_dead_values(std::move(graph));
  // Unrolling makes slices, so it comes first. Both passes only need to know the tile roughly.
  const int likely_tile = choose_tile(graph);
  graph = unroll_reductions(graph, likely_tile);
  graph = push_slices(graph, likely_tile);
  graph = remove_dead_values(std::move(graph));
  deinterleave(graph);
  graph = remove_dead_values(std::move(graph));
  leave_factors_in_tables(graph);

  if (given_tile) return assemble(std::move(graph), *given_tile);
  Bytecode code = assemble(graph, choose_tile(graph));
  if (const std::optional<int> tile = longer_tile(code)) return assemble(std::move(graph), *tile);
  return code;
}

}  // namespace ortweld::cpu
