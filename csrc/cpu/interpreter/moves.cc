// A move is made either a run at a time, row by row, or a vector at a time across the tile's rows.
#include <algorithm>
#include <numeric>

#include "cpu/interpreter/passes.h"

namespace ortweld::cpu {
namespace {

using Elements = std::span<const Move::Element>;

// The longest length into which an operand's share can be cut, so that within each piece the index
// rises by `step`.
int run_length(Elements elements, int operand, int step) {
  int common = 0;
  for (size_t first = 0, end; first < elements.size(); first = end) {
    end = first + 1;
    if (elements[first].operand != operand) continue;
    while (end < elements.size() &&
           elements[end] == Move::Element{operand, elements[end - 1].index + step}) {
      ++end;
    }
    common = std::gcd(common, int(end - first));
  }
  return common;
}

Runs runs_from(Elements elements, int operand) {
  // Shorter runs move faster an element at a time.
  constexpr int kLeastRun = 4;
  const int copied = run_length(elements, operand, 1);
  const int repeated = run_length(elements, operand, 0);
  Runs runs{std::max(copied, repeated), repeated > copied};
  if (runs.length < kLeastRun) runs.length = 1;
  for (int k = 0; k < std::ssize(elements); ++k) {
    if (elements[k].operand != operand) continue;
    runs.firsts.push_back({k, elements[k].index});
    k += runs.length - 1;
  }
  return runs;
}

// Covers one vector's elements with as few windows as will hold them.
void add_windows(Elements lanes, int to, int window_size, std::vector<Shuffle::Window>& windows) {
  std::vector<Move::Element> sorted(lanes.begin(), lanes.end());
  std::ranges::sort(sorted);
  for (auto next = sorted.begin(); next != sorted.end();) {
    const auto [operand, from] = *next;
    Shuffle::Window& window = windows.emplace_back(Shuffle::Window{from, to, operand});
    // The first window may fill lanes that are not its own, since the others come after it.
    std::ranges::fill(window.picks, next == sorted.begin() ? 0 : -1);
    for (size_t k = 0; k < lanes.size(); ++k) {
      const int pick = lanes[k].index - from;
      if (lanes[k].operand == operand && pick >= 0 && pick < window_size)
        window.picks[k] = int8_t(pick);
    }
    next = std::ranges::lower_bound(sorted, Move::Element{operand, from + window_size});
  }
}

// Whether the tile repeats itself after `period` elements. If so, it gives how far each operand
// has advanced by then.
std::optional<std::map<int, int>> advances_after(Elements tile, size_t period) {
  std::map<int, int> advances;
  for (size_t k = period; k < tile.size(); ++k) {
    const auto [operand, earlier] = tile[k - period];
    const int advance = advances.try_emplace(operand, tile[k].index - earlier).first->second;
    if (tile[k] != Move::Element{operand, earlier + advance}) return std::nullopt;
  }
  return advances;
}

// Keeps only the windows of a merge's first period.
void cut_to_period(Shuffle& merge, Elements tile, int lanes) {
  constexpr int kMostVectors = 64;
  // The windows of a last vector that is not whole would reach too far.
  if (tile.size() % lanes != 0) return;
  for (int period = lanes; period <= kMostVectors * lanes && period < merge.period;
       period += lanes) {
    std::optional<std::map<int, int>> advances = advances_after(tile, period);
    if (!advances) continue;
    merge.period = period;
    std::erase_if(merge.windows,
                  [&](const Shuffle::Window& window) { return window.to >= period; });
    for (Shuffle::Window& window : merge.windows) window.advance = (*advances)[window.operand];
  }
}

Shuffle shuffle_for(const Graph& graph, const Value& value, int rows) {
  const int lanes = simd().formulas.lanes;
  std::vector<Move::Element> tile;
  for (int row = 0; row < rows; ++row) {
    for (const auto [operand, index] : value.as<Move>()->elements)
      tile.push_back({operand, row * graph[value.operands[operand]].width + index});
  }
  Shuffle shuffle;
  bool copies = true;
  bool repeats = true;
  int vectors = 0;
  for (int to = 0; to < std::ssize(tile); to += lanes, ++vectors) {
    const Elements vector = Elements(tile).subspan(to, lesser<size_t>(lanes, tile.size() - to));
    add_windows(vector, to, 2 * lanes, shuffle.windows);
    copies &= run_length(vector, 0, 1) == std::ssize(vector);
    repeats &= run_length(vector, 0, 0) == std::ssize(vector);
  }
  shuffle.period = vectors * lanes;
  if (std::ssize(shuffle.windows) > vectors || value.operands.size() > 1) {
    cut_to_period(shuffle, tile, lanes);
    return shuffle;
  }
  using enum Shuffle::Form;
  shuffle.form = copies ? copy : repeats ? splat : permute;
  // A formula takes several vectors at a time.
  while (shuffle.windows.size() % Shuffle::kMostVectors != 0) shuffle.windows.emplace_back();
  return shuffle;
}

// In cycles, roughly.
int64_t cost_of_row(const Runs& runs) {
  const int pieces = runs.length / 16 + runs.length % 16 / 4 + runs.length % 4;
  return std::ssize(runs.firsts) * (runs.length == 1 ? 1 : 2 + pieces);
}

int64_t cost_of_tile(const Shuffle& merge, int64_t elements) {
  return std::ssize(merge.windows) * (2 + 2 * ceil_div(elements, merge.period));
}

}  // namespace

void plan_moves(Graph& graph, int tile) {
  for (Value& value : graph.values) {
    Move* move = value.as<Move>();
    if (!move) continue;
    int64_t cost_of_runs = 0;
    for (int k = 0; k < std::ssize(value.operands); ++k) {
      move->runs.push_back(runs_from(move->elements, k));
      cost_of_runs += tile * cost_of_row(move->runs.back());
    }
    if (simd().formulas.lanes == 0 || size_of(value.type) != sizeof(float)) continue;
    const int most = tile == 1 ? kMaxScanRowSize : kMaxRowSize;
    if (value.is_uniform || int64_t(tile) * value.width > most) continue;
    Shuffle shuffle = shuffle_for(graph, value, tile);
    if (shuffle.form != Shuffle::Form::merge ||
        cost_of_tile(shuffle, tile * value.width) < cost_of_runs) {
      move->shuffle = std::move(shuffle);
    }
  }
}

}  // namespace ortweld::cpu
