#include "cpu/interpreter/row_lowering.h"

#include <algorithm>

namespace ortweld::cpu {
namespace {

int lower_concat(Graph& graph, const RowInstruction& concat, std::span<const int> pieces) {
  const int outer = around_axis(concat.shape, concat.axis).outer;
  std::vector<Move::Element> elements;
  for (int line = 0; line < outer; ++line) {
    for (int piece : pieces) {
      const int length = graph[piece].width / outer;
      for (int k = 0; k < length; ++k) elements.push_back({piece, line * length + k});
    }
  }
  return graph.move(std::move(elements));
}

int lower_matmul(Graph& graph, const RowProgram& body, int id, std::vector<int> operands,
                 Bf16Choice choice) {
  // Below this, padding and packing cost more than the bf16 instructions save.
  constexpr int kLeastSide = 32;
  const RowInstruction& row = body[id];
  const Shape& matrix = body[row.operands[1]].shape;
  MatMul product{nullptr, int(matrix[0]), int(matrix[1])};
  if (lesser(product.depth, product.columns) >= kLeastSide && !graph[operands[0]].is_uniform) {
    const Microkernel& microkernel = choice.for_type(body[row.operands[0]].type);
    if (&microkernel != &simd().matmul.in_float32) product.microkernel = &microkernel;
  }
  if (const Microkernel* microkernel = product.microkernel) {
    const PackMatrix pack{microkernel, product.depth, product.columns};
    const int64_t elements =
        round_up(product.depth, microkernel->depth_unit) * product.sums_stride();
    operands[1] = graph.add({pack,
                             DType::u8,
                             int(elements * microkernel->element_bytes),
                             {graph.before_widening(operands[1])}});
  }
  return graph.add(
      {product, DType::f32, row.size(), operands, int(cost_of(body, id) / row.size())});
}

int lower_instruction(Graph& graph, const RowProgram& body, int id,
                      const std::vector<int>& operands, Bf16Choice choice) {
  const RowInstruction& row = body[id];
  switch (row.kind) {
    case Kind::constant:
      return graph.constant(row.type, row.bits);
    case Kind::load:
      if (row.at.access == Access::computed)
        return graph.widen(graph.add({Lookup{row.number}, row.type, row.size(), operands}));
      return graph.widen(graph.load({row.number, row.size()}, row.type, row.is_shared()));
    case Kind::view:
      return graph.view(operands[0], viewed_elements(row));
    case Kind::concat:
      return lower_concat(graph, row, operands);
    case Kind::matmul:
      return lower_matmul(graph, body, id, operands, choice);
    case Kind::sample: {
      const Sample sample{row.number, row.sampling, row.size() / graph[operands[0]].width};
      const int cost = int(cost_of(body, id) / row.size());
      return graph.add({sample, DType::f32, row.size(), operands, cost});
    }
    case Kind::fold: {
      const AroundAxis around = around_axis(body[row.operands[0]].shape, row.axis);
      const Reduce reduce{row.fold, around, simd().tiles.fold(row.fold, row.type)};
      return graph.add({reduce, wide_type(row.type), row.size(), operands, around.length});
    }
    default:
      return graph.elementwise(row, body[row.operands[0]].type, operands);
  }
}

// The value of which `id` repeats each element in place, if it does no more.
std::optional<int> scales_of(const Graph& graph, int id) {
  const Value& value = graph[id];
  if (!value.as<Move>() || value.operands.size() > 1) return std::nullopt;
  const int heads = graph[value.operands[0]].width;
  if (value.width % heads != 0) return std::nullopt;
  for (int k = 0; k < value.width; ++k) {
    if (value.as<Move>()->elements[k].index != k / (value.width / heads)) return std::nullopt;
  }
  return value.operands[0];
}

// A message as rows, times a scale for each head if there are any.
struct ScaledRows {
  int rows;
  std::optional<int> scales;
};

ScaledRows split_message(const Graph& graph, int message, DType type) {
  int id = message;
  if (is_narrow(type)) {
    const Convert* rounding = graph[id].as<Convert>();
    if (!rounding || rounding->to != type) return {message, std::nullopt};
    id = graph[id].operands[0];
  }
  const Value& product = graph[id];
  if (product.as<Apply>() && product.as<Apply>()->opcode == Opcode::mul &&
      product.type == DType::f32) {
    for (int k : {0, 1}) {
      if (const std::optional<int> scales = scales_of(graph, product.operands[1 - k]))
        return {product.operands[k], scales};
    }
  }
  return {message, std::nullopt};
}

// Whether the scatter's loop can take the rows from their table, and the scales in their type.
bool reads_in_place(const Graph& graph, const Store& store, const ScaledRows& message) {
  constexpr int kLeastHead = 8;
  const Value& rows = graph[graph.before_widening(message.rows)];
  if (store.at.access != Access::owner || !rows.as<Load>() || rows.is_uniform) return false;
  if (rows.type != store.type) return false;
  if (!message.scales) return rows.width >= kLeastHead;
  const Value& scales = graph[graph.before_widening(*message.scales)];
  const DType rounded_to = scales.as<Convert>() ? scales.as<Convert>()->to : scales.type;
  if (is_narrow(store.type) && rounded_to != store.type) return false;
  return store.scatter.reduction == Reduction::add && rows.width >= scales.width * kLeastHead;
}

// The pieces of a concatenation, if they are long enough to be scattered one by one.
std::vector<int> pieces_of(Graph& graph, int id) {
  constexpr int kLeastPiece = 16;
  if (!graph[id].as<Move>() || graph[id].operands.size() == 1) return {id};
  std::vector<std::vector<Move::Element>> runs;
  for (const auto [operand, index] : graph[id].as<Move>()->elements) {
    const int value = graph[id].operands[operand];
    if (runs.empty() || runs.back()[0].operand != value) runs.emplace_back();
    runs.back().push_back({value, index});
  }
  if (std::ranges::any_of(runs, [](const auto& run) { return run.size() < kLeastPiece; }))
    return {id};
  std::vector<int> pieces;
  for (auto& run : runs) pieces.push_back(graph.move(std::move(run)));
  return pieces;
}

// Adds an output to the graph for a message, or for a piece of one.
void lower_message(Graph& graph, const Store& store, int id, OutputCode& output) {
  const auto loop_for = simd().scatters.accumulate;
  const ScaledRows message = split_message(graph, id, store.type);
  if (!reads_in_place(graph, store, message)) {
    output.loop = loop_for(store.scatter.reduction, wide_type(store.type), false);
    return graph.output(id);
  }
  output.loop = loop_for(store.scatter.reduction, store.type, message.scales.has_value());
  output.source = graph[graph.before_widening(message.rows)].as<Load>()->source;
  if (!message.scales) return graph.output(graph.constant(DType::f32, 0));
  output.head_width = graph[id].width / graph[*message.scales].width;
  graph.output(graph.narrow(*message.scales, store.type));
}

}  // namespace

StageCode lower_stage(const RowProgram& body, Bf16Choice choice) {
  Graph graph;
  std::vector<int> ids;
  for (int id = 0; id < body.size(); ++id) {
    std::vector<int> operands;
    for (int operand : body[id].operands) operands.push_back(ids[operand]);
    ids.push_back(lower_instruction(graph, body, id, operands, choice));
  }
  std::vector<OutputCode> outputs;
  for (size_t k = 0; k < body.stores.size(); ++k) {
    const Store& store = body.stores[k];
    const int id = ids[store.value];
    Range columns{0, 0};
    for (int piece : store.at.access == Access::owner ? pieces_of(graph, id) : std::vector{id}) {
      columns = {columns.end, columns.end + graph[piece].width};
      outputs.push_back({k, columns});
      if (store.scatters()) {
        lower_message(graph, store, piece, outputs.back());
      } else {
        outputs.back().loop = simd().scatters.accumulate(Reduction::none, store.type, false);
        graph.output(graph.narrow(piece, store.type));
      }
    }
  }
  return {compile(std::move(graph)), std::move(outputs)};
}

}  // namespace ortweld::cpu
