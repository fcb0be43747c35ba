#include <algorithm>
#include <bit>
#include <utility>

#include "cpu/interpreter/passes.h"

namespace ortweld::cpu {
namespace {

class BufferAllocator {
 public:
  explicit BufferAllocator(Bytecode& code) : code_(code), graph_(code.graph) {}

  void run() {
    for (int id : code_.uniform_steps) {
      Value& value = graph_[id];
      value.buffer = acquire(value.row_bytes() * (value.fills_tile ? value.copies(code_.tile) : 1));
      value.scratch = acquire(scratch_bytes(value));
    }
    assign(code_.steps, graph_.results);
    code_.workspace_bytes += Shuffle::kWindowBytes;
  }

 private:
  int64_t acquire(int64_t bytes) {
    std::vector<int64_t>& free = free_[bytes];
    if (free.empty())
      return std::exchange(code_.workspace_bytes, code_.workspace_bytes + round_up(bytes, 64));
    const int64_t buffer = free.back();
    free.pop_back();
    return buffer;
  }

  int64_t buffer_bytes(int id) const {
    const Load* load = graph_[id].as<Load>();
    const bool has_none = graph_[id].as<Output>() || (load && load->stays_in_table);
    return has_none ? 0 : graph_[id].row_bytes() * code_.tile;
  }

  int64_t scratch_bytes(const Value& value) const {
    if (const MatMul* product = value.as<MatMul>()) {
      if (!product->microkernel) return graph_[value.operands[0]].row_bytes() * code_.tile;
      const int64_t sums = MatMul::kBlockRows * product->sums_stride() * sizeof(float);
      return 2 * product->factor_bytes() + sums;
    }
    // One side at a time packs what it captures.
    const Select* select = value.as<Select>();
    if (!select || select->strategy != Strategy::compact) return 0;
    int64_t most = 0;
    for (const Side& side : select->sides) {
      int64_t bytes = 0;
      for (int id : side.captures) bytes += buffer_bytes(id);
      most = std::max(most, bytes);
    }
    return most;
  }

  // What a step reads from its own scope and those around it.
  static std::vector<int> reads(const Value& value) {
    const Select* select = value.as<Select>();
    if (!select || !select->strategy) return value.operands;
    std::vector<int> ids{value.operands[0]};
    for (const Side& side : select->sides)
      ids.insert(ids.end(), side.captures.begin(), side.captures.end());
    return ids;
  }

  void release_if_among(int id, const std::vector<int>& steps) {
    if (std::ranges::binary_search(steps, id)) free_[buffer_bytes(id)].push_back(graph_[id].buffer);
  }

  // Every buffer taken here is free again on return, but for those that `results` lie in.
  void assign(const std::vector<int>& steps, std::span<const int> results) {
    std::map<int, int> last_reader;
    for (int id : steps) {
      for (int read : reads(graph_[id])) last_reader[read] = id;
    }
    for (int id : results) last_reader.erase(id);
    for (int id : steps) {
      Value& value = graph_[id];
      value.buffer = acquire(buffer_bytes(id));
      value.scratch = acquire(scratch_bytes(value));
      if (const Select* select = value.as<Select>()) {
        for (int k : {0, 1}) assign(select->sides[k].steps, {&value.operands[k + 1], 1});
        for (int k : {0, 1}) release_if_among(value.operands[k + 1], select->sides[k].steps);
      }
      free_[scratch_bytes(value)].push_back(value.scratch);
      for (const auto& [read, reader] : last_reader) {
        if (reader == id) release_if_among(read, steps);
      }
    }
  }

  Bytecode& code_;
  Graph& graph_;
  std::map<int64_t, std::vector<int64_t>> free_;  // by size
};

// Notes what a step needs of the buffers that it reads and writes.
void mark_needs(Graph& graph, Value& step) {
  const Move* move = step.as<Move>();
  const Formula* formula = step.as<Formula>();
  const bool shuffles = move && move->shuffle;
  step.is_padded |= shuffles;
  for (size_t k = 0; k < step.operands.size(); ++k) {
    Value& operand = graph[step.operands[k]];
    const bool is_matrix = step.as<MatMul>() && k == 1;
    const bool is_scalar = formula && formula->inputs[k].is_scalar;
    operand.fills_tile |= operand.is_uniform && !is_matrix && !is_scalar;
    operand.is_padded |= shuffles || (formula && formula->inputs[k].shuffle);
    if (!formula || formula->inputs[k].shuffle) operand.period = 0;
  }
}

}  // namespace

void allocate_buffers(Bytecode& code) {
  Graph& graph = code.graph;
  for (Value& value : graph.values) {
    value.element_bytes = size_of(value.type);
    if (std::has_single_bit(unsigned(value.width)))
      value.period = std::max(value.width, Formula::kMostElements);
    if (!value.is_uniform) mark_needs(graph, value);
  }
  BufferAllocator(code).run();
}

}  // namespace ortweld::cpu
