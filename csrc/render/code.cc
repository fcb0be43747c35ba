#include "render/code.h"

#include <algorithm>

#include "core/too_large.h"

namespace ortweld::cuda {

void Code::add(Block& block, int size, const std::string& statement) {
  block.lines.add(statement);
  block.size += size;
  require_room(block.size <= kMaxStatements, kTooLong);
}

std::string Code::number(const Block& block, const LaneMap& map) {
  if (map.is_constant()) return concat(map[0]);
  if (block.outer != nullptr) {
    const int slots = block.outer->slots;
    const int stride = map[slots] - map[0];
    const auto advanced = [&](int slot) { return map[slot % slots] + slot / slots * stride; };
    if (map == LaneMap::of(block.slots, advanced)) {
      const LaneMap first(map.begin(), map.begin() + slots);
      return concat(number(*block.outer, first), " + ", stride, " * ", block.counter);
    }
  }
  const LaneMap offsets = map.map([&](int entry) { return entry - map[0]; });
  return concat(look_up(block, offsets), " + ", map[0]);
}

// Maps that differ by a constant share their offsets.
std::string Code::look_up(const Block& block, const LaneMap& offsets) {
  const int run = int(std::ranges::find_if(offsets, std::identity()) - offsets.begin());
  if (offsets == LaneMap::of(block.slots, [&](int slot) { return slot / run * offsets[run]; }))
    return concat("int(unsigned(", block.slot, ") / ", run, ") * ", offsets[run]);
  std::string& table = tables_[offsets];
  if (table.empty()) {
    table_entries_ += block.slots;
    require_room(table_entries_ <= kWarp * kMaxStatements, kTooLong);
    table = new_name('m');
    std::string entries;
    for (int offset : offsets) entries += std::to_string(offset) + ',';
    const auto is_short = [](int offset) { return offset == short(offset); };
    const char* type = std::ranges::all_of(offsets, is_short) ? "short " : "int ";
    globals.add("__device__ const ", type, table, "[] = {", entries, "};");
  }
  return concat(table, "[", block.slot, "]");
}

std::string Code::condition(const Block& block, const LaneMap& flags) {
  const auto first = std::ranges::find(flags, 1);
  const auto end = std::find(first, flags.end(), 0);
  if (std::find(end, flags.end(), 1) != flags.end()) return concat(number(block, flags), " != 0");
  return concat("unsigned(", block.slot, " - ", first - flags.begin(), ") < ", end - first);
}

void Code::for_each_step(Block& outer, int count, const std::function<bool(int)>& continues,
                         const std::function<void(const Steps&)>& write) {
  // A short body is unrolled, so that the loads of several iterations overlap.
  constexpr int kUnrolledSize = 96;
  const int most_trips = greater(4 * kMaxRowSize / outer.slots, 1);
  for (int first = 0, trips; first < count; first += trips) {
    trips = 1;
    while (first + trips < count && trips < most_trips && continues(first + trips)) ++trips;
    if (trips == 1) {
      write({outer, first, outer.slots});
      continue;
    }
    const std::string i = new_name('i');
    Block body{outer.slots * trips, &outer, i, concat(i, " * ", outer.slots, " + ", outer.slot),
               Lines{outer.lines.depth + 1}};
    write({body, first, outer.slots});
    const int unroll = std::clamp(kUnrolledSize / greater(body.size, 1), 1, trips);
    outer.lines.add("#pragma unroll ", unroll);
    outer.lines.add("for (int ", i, " = 0; ", i, " < ", trips, "; ++", i, ") {");
    outer.lines.text += body.lines.text;
    add(outer, unroll * body.size, "}");
  }
}

}  // namespace ortweld::cuda
