// The passes that cut values into parts.
#include <algorithm>
#include <set>

#include "cpu/interpreter/passes.h"

namespace ortweld::cpu {
namespace {

// On fewer elements, starting a step takes longer than its arithmetic.
bool is_worth_a_step(int width, int tile) { return int64_t(width) * tile >= 64; }

bool should_unroll(const Value& value, int tile) {
  const Reduce* reduce = value.as<Reduce>();
  if (!reduce || value.is_uniform || value.type != DType::f32) return false;
  const int lanes = simd().formulas.lanes;
  const auto [outer, length, inner] = reduce->around;
  // From kSumLanes on, a sum has another order.
  if (lanes == 0 || length >= kSumLanes || !is_worth_a_step(value.width, tile)) return false;
  // The reduction's own loop is better for up to four neighbours, and for long lines that end
  // within a vector.
  return inner == 1 ? length > 4 : inner < lanes || inner % lanes == 0;
}

int unroll(Graph& graph, const Reduce& reduce, int operand) {
  const auto [outer, length, inner] = reduce.around;
  const auto slice = [&, inner = inner, length = length, outer = outer](int k) {
    std::vector<int> indices;
    for (int j = 0; j < outer * inner; ++j)
      indices.push_back((j / inner * length + k) * inner + j % inner);
    return graph.view(operand, indices);
  };
  const Opcode opcode = reduce.fold == Fold::max   ? Opcode::max
                        : reduce.fold == Fold::min ? Opcode::min
                                                   : Opcode::add;
  int total = slice(0);
  for (int k = 1; k < length; ++k) total = graph.apply(opcode, {total, slice(k)});
  if (reduce.fold != Fold::mean) return total;
  const int count = graph.constant(DType::f32, bit_cast<uint32_t>(float(length)));
  return graph.apply(Opcode::div, {total, graph.view(count, std::vector<int>(outer * inner))});
}

// Some elements of a row, in ascending order. An empty part stands for the whole.
using Part = std::vector<int>;
const Part kWhole;

std::vector<Load::Columns> columns_of(const Part& part) {
  std::vector<Load::Columns> all;
  for (int index : part) {
    if (all.empty() || all.back().first + all.back().count != index) all.push_back({index, 0});
    ++all.back().count;
  }
  return all;
}

// Going backwards, it finds which parts of each value are read, and whether to compute those in
// place of the whole. Going forwards, it builds them.
class SlicePusher {
 public:
  SlicePusher(const Graph& graph, int tile)
      : old_(graph), tile_(tile), wanted_(graph.size()), built_(graph.size()) {}

  Graph run() {
    count_dense_inputs();
    for (int id : old_.results) wanted_[id].insert(kWhole);
    for (int id = old_.size() - 1; id >= 0; --id) {
      if (wanted_[id].empty()) continue;
      if (!should_split(id)) wanted_[id] = {kWhole};
      for (const Part& part : wanted_[id]) {
        for (size_t k = 0; k < old_[id].operands.size(); ++k)
          wanted_[old_[id].operands[k]].insert(part_of_operand(id, k, part));
      }
    }
    for (int id = 0; id < old_.size(); ++id) {
      for (const Part& part : wanted_[id]) built_[id][part] = build(id, part);
    }
    for (int id : old_.results) new_.results.push_back(find(id, kWhole));
    return std::move(new_);
  }

 private:
  // A slice of a view is only another view. Each other input of the arithmetic takes a new move.
  void count_dense_inputs() {
    for (int id = 0; id < old_.size(); ++id) {
      const Value& value = old_[id];
      int count = !value.is_uniform && !value.as<Move>();
      if (old_.is_elementwise(id)) {
        count = 0;
        for (int operand : std::set(value.operands.begin(), value.operands.end()))
          count += dense_inputs_[operand];
      }
      dense_inputs_.push_back(std::min(count, 2));
    }
  }

  bool should_split(int id) const {
    constexpr size_t kMostParts = 16;
    constexpr int kLineBytes = 64;
    const Value& value = old_[id];
    const std::set<Part>& parts = wanted_[id];
    if (parts.contains(kWhole) || parts.size() > kMostParts || value.is_uniform) return false;
    int64_t total = 0;
    if (value.as<Load>()) {
      for (const Part& part : parts) {
        for (const auto [first, count] : columns_of(part))
          total += std::max(count * size_of(value.type), kLineBytes);
      }
      return total < int64_t(value.width) * size_of(value.type);
    }
    for (const Part& part : parts) total += std::ssize(part);
    if (value.as<Move>()) return total <= value.width;
    if (!old_.is_elementwise(id)) return false;
    if (2 * total <= value.width) return true;
    // Where little is saved, the parts must add few moves, and none of narrow elements.
    return total <= value.width && old_.before_widening(id) == id && dense_inputs_[id] <= 1 &&
           is_worth_a_step(int(total / std::ssize(parts)), tile_);
  }

  std::vector<Move::Element> elements_of(int id, const Part& part) const {
    const std::vector<Move::Element>& all = old_[id].as<Move>()->elements;
    if (part == kWhole) return all;
    std::vector<Move::Element> some;
    for (int index : part) some.push_back(all[index]);
    return some;
  }

  // What this part of a value reads of its operand k.
  Part part_of_operand(int id, size_t k, const Part& part) const {
    if (old_.is_elementwise(id)) return part;
    if (!old_[id].as<Move>()) return kWhole;
    std::vector<bool> is_read(old_[old_[id].operands[k]].width);
    for (const auto [operand, index] : elements_of(id, part)) {
      if (operand == int(k)) is_read[index] = true;
    }
    Part read;
    for (size_t index = 0; index < is_read.size(); ++index) {
      if (is_read[index]) read.push_back(int(index));
    }
    return read.size() == is_read.size() ? kWhole : read;
  }

  int build(int id, const Part& part) {
    Value value = old_[id];
    std::vector<Part> parts;
    for (size_t k = 0; k < value.operands.size(); ++k) {
      parts.push_back(part_of_operand(id, k, part));
      value.operands[k] = find(value.operands[k], parts[k]);
    }
    if (value.as<Move>()) {
      std::vector<Move::Element> elements = elements_of(id, part);
      for (auto& [operand, index] : elements) {
        const Part& read = parts[operand];
        if (read != kWhole) index = int(std::ranges::lower_bound(read, index) - read.begin());
        operand = value.operands[operand];
      }
      return new_.move(std::move(elements));
    }
    if (part != kWhole) value.width = int(part.size());
    if (Load* load = value.as<Load>()) load->columns = columns_of(part);
    return new_.add(std::move(value));
  }

  int find(int id, const Part& part) {
    if (!built_[id].contains(part)) built_[id][part] = new_.view(built_[id].at(kWhole), part);
    return built_[id][part];
  }

  const Graph& old_;
  int tile_;
  std::vector<int> dense_inputs_;
  std::vector<std::set<Part>> wanted_;
  std::vector<std::map<Part, int>> built_;
  Graph new_;
};

}  // namespace

Graph unroll_reductions(const Graph& graph, int tile) {
  Graph unrolled;
  std::vector<int> new_ids;
  for (Value value : graph.values) {
    for (int& operand : value.operands) operand = new_ids[operand];
    new_ids.push_back(should_unroll(value, tile)
                          ? unroll(unrolled, *value.as<Reduce>(), value.operands[0])
                          : unrolled.add(std::move(value)));
  }
  for (int id : graph.results) unrolled.results.push_back(new_ids[id]);
  return unrolled;
}

Graph push_slices(const Graph& graph, int tile) { return SlicePusher(graph, tile).run(); }

}  // namespace ortweld::cpu
