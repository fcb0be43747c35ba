#include "render/lanes.h"

#include <algorithm>
#include <bit>

namespace ortweld::cuda {
namespace {

int ceil_power(int n) { return int(std::bit_ceil(unsigned(n))); }

// Where the widest rows are only added up to shorter ones, each lane should have a whole pack of
// those. More lanes would only repeat the work that the terms share, such as their weights.
int lanes_for_folded_rows(const RowProgram& body, int widest, int longest) {
  constexpr int kLeastLanes = 8, kMostRegisters = 32, kAny = 8 * kWarp;
  int stored = 1;
  for (const Store& store : body.stores) stored = greater(stored, body[store.value].size());
  const auto shortens = [&](const RowInstruction& row) {
    if (row.kind != Kind::fold || body[row.operands[0]].size() != widest) return false;
    return around_axis(body[row.operands[0]].shape, row.axis).inner == stored;
  };
  if (stored % longest != 0 || std::ranges::none_of(body.instructions, shortens)) return kAny;
  const int lanes = ceil_power(stored / longest);
  return lanes >= kLeastLanes && widest <= kMostRegisters * lanes ? lanes : kAny;
}

}  // namespace

bool LaneMap::is_constant() const {
  return std::ranges::count(*this, front()) == std::ssize(*this);
}

Distribution distribute(int size, int lanes, int longest) {
  int length = pack_length(size, longest);
  while (length > 1 && size / length <= lanes / 2) length /= 2;
  const int packs = size / length;
  return {lanes, length, packs, greater(lanes / ceil_power(packs), 1)};
}

FoldLayout fold_layout(AroundAxis around, int lanes, int longest) {
  const int size = around.outer * around.inner;
  FoldLayout layout{greater(lanes / ceil_power(size), 1), {}};
  if (around.inner > 1 || around.length < 8) {
    const Distribution row = distribute(size, lanes, longest);
    for (int step = 0; step < row.steps(); ++step) {
      for (int k = 0; k < row.length; ++k) {
        layout.results.push_back(
            LaneMap::of(lanes, [&](int lane) { return row.first(step, lane) + k; }));
      }
    }
    return layout;
  }
  // Along a long last axis, adjacent lanes should read adjacent packs.
  const int packs = around.length / pack_length(around.length, longest);
  layout.group = std::clamp(ceil_power(packs), layout.group, lanes);
  for (int first = 0; first < size; first += lanes / layout.group) {
    layout.results.push_back(LaneMap::of(
        lanes, [&](int lane) { return lesser(first + lane / layout.group, size - 1); }));
  }
  return layout;
}

int widest_row(const RowProgram& body) {
  int widest = 1;
  for (const RowInstruction& row : body.instructions) {
    if (!row.is_matrix()) widest = greater(widest, row.size());
  }
  return widest;
}

int lanes_for(const RowProgram& body, int longest, bool is_scan) {
  const int widest = widest_row(body);
  // A fold shuffles, which only the lanes of one warp can do, or those of a scan's block.
  const bool folds = std::ranges::count(body.instructions, Kind::fold, &RowInstruction::kind) > 0;
  int most = is_scan ? kMaxScanLanes : folds ? kWarp : 8 * kWarp;
  // Each lane finds a point's taps for itself, so it should want several of the channels.
  for (const RowInstruction& row : body.instructions) {
    const int channels = row.kind == Kind::sample ? row.size() / body[row.operands[0]].size() : 0;
    if (folds && channels >= 16) most = lesser(most, ceil_power(channels) / 4);
  }
  if (!is_scan) most = lesser(most, lanes_for_folded_rows(body, widest, longest));
  const int packs = widest / pack_length(widest, longest), dividing = packs & -packs;
  // A scan waits for each iteration, which more lanes finish sooner.
  if (is_scan) return lesser(ceil_power(packs), most);
  // Three packs to a lane leave no lane idle. But atomics merge only across lanes.
  const bool has_atomics = std::ranges::any_of(
      body.stores, [](const Store& store) { return store.at.access == Access::indexed; });
  if (packs == 3 * dividing && (dividing > 1 || !has_atomics)) return lesser(dividing, most);
  return lesser(ceil_power(packs), most);
}

}  // namespace ortweld::cuda
