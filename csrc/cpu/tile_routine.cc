#include "cpu/tile_routine.h"

#include <algorithm>
#include <map>
#include <utility>

#include "cpu/routine.h"

namespace ortweld::cpu {
namespace {

// A few buffers of this many elements fit in L1.
constexpr int kTileElements = 1024;
constexpr int kMaxTile = 256;
// Shorter runs move faster an element at a time.
constexpr int kMinRun = 4;

Runs runs_of_view(const RowInstruction& view, int from_size) {
  const Layout layout = Layout{view.shape, {view.strides}}.collapsed();
  const int64_t stride = layout.strides[0].back();
  Runs runs{from_size, view.size(), int(layout.sizes.back()), stride == 0};
  if (runs.length < kMinRun || (stride != 0 && stride != 1)) runs.length = 1;
  const std::vector<int> elements = viewed_elements(view);
  for (int k = 0; k < view.size(); k += runs.length) runs.firsts.push_back({k, elements[k]});
  return runs;
}

std::vector<Runs> runs_of_concat(const RowProgram& body, const RowInstruction& concat) {
  const AroundAxis whole = around_axis(concat.shape, concat.axis);
  std::vector<Runs> all;
  int first = 0;
  for (int operand : concat.operands) {
    const int size = body[operand].size();
    Runs& runs = all.emplace_back(Runs{size, concat.size(), size / whole.outer, false});
    for (int k = 0; k < whole.outer; ++k) {
      runs.firsts.push_back({first + k * whole.length * whole.inner, k * runs.length});
    }
    first += runs.length;
  }
  return all;
}

bool changes_nothing(const Runs& runs) {
  int next = 0;
  for (const auto [to, from] : runs.firsts) {
    if (from != next) return false;
    next += runs.length;
  }
  return runs.from_size == runs.to_size && (runs.length == 1 || !runs.repeats);
}

}  // namespace

TileRoutine::TileRoutine(const Stage& stage) : body(stage.body), values(body.size()) {
  int widest = 1;
  for (int id = 0; id < body.size(); ++id) {
    const RowInstruction& row = body[id];
    Value& value = values[id];
    value.width = row.size();
    value.bytes = value.width * size_of(wide_type(row.type));
    value.stored_bytes = value.width * size_of(row.type);
    value.uniform =
        row.kind == Kind::load
            ? row.at.access == Access::shared
            : std::ranges::all_of(row.operands, [&](int k) { return values[k].uniform; });
    choose_loop(id);
    widest = std::max(widest, value.width);
    if (value.uniform) {
      uniform_steps.push_back(id);
    } else {
      steps.push_back(id);
      cost += value.width * std::max(row.cost(), 1);
    }
  }
  for (const Store& store : body.stores) cost += 2 * values[store.value].width;
  tile = std::clamp(kTileElements / widest, 1, kMaxTile);
  staging = reserve(widest * sizeof(Float16));
  assign_buffers();
}

void TileRoutine::choose_loop(int id) {
  const RowInstruction& row = body[id];
  Value& value = values[id];
  value.owner = id;
  if (row.kind == Kind::load) {
    value.loop = simd().elementwise.widen(row.type);
  } else if (row.kind == Kind::fold) {
    value.fold = simd().tiles.fold(row.fold, row.type);
    value.around = around_axis(body[row.operands[0]].shape, row.axis);
  } else if (row.kind == Kind::concat) {
    value.runs = runs_of_concat(body, row);
  } else if (row.kind == Kind::view) {
    value.runs = {runs_of_view(row, values[row.operands[0]].width)};
    if (changes_nothing(value.runs[0])) value.owner = values[row.operands[0]].owner;
  } else if (row.kind != Kind::constant) {
    value.loop = arithmetic_loop(row, body[row.operands[0]].type);
    if (value.loop == nullptr) value.owner = values[row.operands[0]].owner;
  }
  if (!value.runs.empty()) value.move = simd().tiles.move(wide_type(row.type));
}

int64_t TileRoutine::reserve(int row_bytes) {
  return std::exchange(workspace_bytes,
                       workspace_bytes + ceil_div(int64_t(row_bytes) * tile, 64) * 64);
}

void TileRoutine::assign_buffers() {
  std::map<int, int> last_reader;
  for (int id : steps) {
    for (int operand : body[id].operands) last_reader[values[operand].owner] = id;
  }
  for (const Store& store : body.stores) last_reader[values[store.value].owner] = body.size();
  for (int id : uniform_steps) {
    if (values[id].owner == id) values[id].buffer = reserve(values[id].bytes);
    if (last_reader.erase(id) > 0) repeated.push_back(id);
  }

  std::map<int, std::vector<int64_t>> free_buffers;  // by the size of a row
  for (int id : steps) {
    Value& value = values[id];
    std::vector<int64_t>& free = free_buffers[value.bytes];
    if (value.owner == id) {
      if (free.empty()) free.push_back(reserve(value.bytes));
      value.buffer = free.back();
      free.pop_back();
    }
    for (const auto& [read, reader] : last_reader) {
      if (reader == id) free_buffers[values[read].bytes].push_back(values[read].buffer);
    }
  }
}

}  // namespace ortweld::cpu
