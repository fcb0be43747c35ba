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

}  // namespace

TileRoutine::TileRoutine(const Stage& stage, Bf16Choice choice)
    : body(stage.body), values(body.size()) {
  for (int id = 0; id < body.size(); ++id) {
    const RowInstruction& row = body[id];
    Value& value = values[id];
    value.width = row.size();
    value.bytes = value.width * size_of(wide_type(row.type));
    value.stored_bytes = value.width * size_of(row.type);
    value.uniform =
        row.kind == Kind::load
            ? row.is_shared()
            : std::ranges::all_of(row.operands, [&](int k) { return values[k].uniform; });
    choose_loop(id);
  }
  for (const Store& store : body.stores) {
    shortcuts.push_back(find_shortcut(store));
    cost += 2 * values[store.value].width;
    if (shortcuts.back()) looked_up.push_back(shortcuts.back()->load);
  }
  choose_dots();
  choose_multipliers(choice);
  choose_formulas();
  choose_steps();
  assign_buffers();
}

std::optional<TileRoutine::Shortcut> TileRoutine::find_shortcut(const Store& store) const {
  constexpr int kMinHead = 8;
  if (store.at.access != Access::owner) return std::nullopt;
  const auto operand = [&](int id, int k) { return values[body[id].operands[k]].owner; };
  const auto shortcut = [&](int load, std::optional<int> scale) -> std::optional<Shortcut> {
    const RowInstruction& row = body[load];
    const int heads = scale ? values[*scale].width : 1;
    if (row.kind != Kind::load || values[load].uniform || row.at.access == Access::slot ||
        row.type != store.type || row.size() < heads * kMinHead) {
      return std::nullopt;
    }
    const auto loop =
        simd().tiles.accumulate_gathered(store.scatter.reduction, store.type, scale.has_value());
    if (loop == nullptr) return std::nullopt;
    return Shortcut{loop, load, scale};
  };

  int message = values[store.value].owner;
  if (body[message].kind == Kind::load) return shortcut(message, std::nullopt);
  if (is_narrow(store.type)) {
    if (body[message].kind != Kind::cast) return std::nullopt;
    message = operand(message, 0);
  }
  if (body[message].kind != Kind::apply || body[message].opcode != Opcode::mul ||
      body[message].type != DType::f32) {
    return std::nullopt;
  }
  for (int k : {0, 1}) {
    const int factor = operand(message, 1 - k);
    if (body[factor].kind != Kind::view) continue;
    if (!repeats_each_element(body[factor], values[operand(factor, 0)].width)) continue;
    if (const auto found = shortcut(operand(message, k), operand(factor, 0))) return found;
  }
  return std::nullopt;
}

// What the stores read from buffers.
std::vector<int> TileRoutine::results() const {
  std::vector<int> ids;
  for (size_t k = 0; k < shortcuts.size(); ++k) {
    if (!shortcuts[k]) {
      ids.push_back(body.stores[k].value);
    } else if (shortcuts[k]->scale) {
      ids.push_back(*shortcuts[k]->scale);
    }
  }
  return ids;
}

void TileRoutine::choose_dots() {
  for (int id = 0; id < body.size(); ++id) {
    RowInstruction& row = body.instructions[id];
    Value& value = values[id];
    if (row.kind != Kind::fold || row.fold != Fold::sum || value.uniform) continue;
    const RowInstruction& product = body[values[row.operands[0]].owner];
    value.is_dot = product.kind == Kind::apply && product.opcode == Opcode::mul &&
                   product.type == DType::f32 && value.around.inner == 1 &&
                   value.around.length >= kFoldLanes;
    if (value.is_dot) row.operands = product.operands;
  }
}

void TileRoutine::leave_factors() {
  for (int id : steps) values[id].is_left = body[id].kind == Kind::load && !values[id].loop;
  for (int id : results()) values[values[id].owner].is_left = false;
  for (int id : steps) {
    if (values[id].is_dot || values[id].owner != id) continue;
    for (int operand : body[id].operands) values[values[operand].owner].is_left = false;
  }
}

void TileRoutine::choose_multipliers(Bf16Choice choice) {
  // Below this, padding and packing cost more than the instructions save.
  constexpr int kLeastSide = 32;
  int64_t deepest = 0, widest = 0;
  for (int id = 0; id < body.size(); ++id) {
    if (body[id].kind != Kind::matmul || values[id].uniform) continue;
    const Shape& matrix = body[body[id].operands[1]].shape;
    if (lesser(matrix[0], matrix[1]) < kLeastSide) continue;
    const Multiplier& multiplier = choice.for_type(body[body[id].operands[0]].type);
    if (&multiplier == &simd().matmul.in_float32) continue;
    const int64_t depth = round_up(matrix[0], multiplier.depth_unit);
    const int64_t width = round_up(matrix[1], multiplier.column_unit);
    values[id].multiplier = &multiplier;
    values[id].packed_matrix = reserve(depth * width * multiplier.element_bytes, 1);
    deepest = greater(deepest, depth);
    widest = greater(widest, width);
  }
  product_space.narrow = reserve(deepest * sizeof(BFloat16), kProductBlock);
  product_space.left = reserve(deepest * sizeof(BFloat16), kProductBlock);
  product_space.sums = reserve(widest * sizeof(float), kProductBlock);
}

void TileRoutine::choose_formulas() {
  const std::vector<int> stored = results();
  std::vector<Term> terms;
  for (int id = 0; id < body.size(); ++id) {
    const bool repeats_one = body[id].kind == Kind::view && terms[body[id].operands[0]].is_scalar;
    const bool is_scalar = values[id].uniform && (values[id].width == 1 || repeats_one);
    terms.push_back({body[id], std::ranges::count(stored, id) > 0, values[id].uniform, is_scalar});
  }
  for (auto& [id, formula] : find_formulas(terms)) {
    body.instructions[id].operands = formula.inputs;
    cost += int64_t(formula.cost) * values[id].width;
    values[id].formula = std::move(formula);
  }
}

void TileRoutine::choose_steps() {
  std::vector<bool> needed(body.size());
  for (int id : results()) needed[id] = true;
  for (int id = body.size() - 1; id >= 0; --id) {
    if (!needed[id]) continue;
    for (int operand : body[id].operands) needed[operand] = true;
  }
  int widest = 1;
  int product_rows = 0;
  for (int id = 0; id < body.size(); ++id) {
    if (!needed[id]) continue;
    if (body[id].kind == Kind::matmul)
      product_rows = std::max(product_rows, values[id].multiplier ? kProductBlock : kProductRows);
    if (values[id].uniform) {
      uniform_steps.push_back(id);
      continue;
    }
    steps.push_back(id);
    cost += cost_of(body, id);
    if (body[id].kind == Kind::load) looked_up.push_back(id);
  }
  leave_factors();
  for (int id = 0; id < body.size(); ++id) {
    if (needed[id] && !body[id].is_matrix() && !values[values[id].owner].is_left)
      widest = std::max(widest, values[id].width);
  }
  tile = std::clamp(kTileElements / widest, 1, kMaxTile);
  // Each part of a matrix should serve many rows while it is in L1.
  if (product_rows > 0) tile = int(ceil_div(2 * tile, product_rows)) * product_rows;
  staging = reserve(widest * sizeof(Float16), tile);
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
    const Value& from = values[row.operands[0]];
    if (from.width == value.width && repeats_each_element(row, from.width))
      value.owner = from.owner;
  } else if (row.kind != Kind::constant && row.kind != Kind::matmul) {
    value.loop = arithmetic_loop(row, body[row.operands[0]].type);
    if (value.loop == nullptr) value.owner = values[row.operands[0]].owner;
  }
  if (!value.runs.empty()) value.move = simd().tiles.move(wide_type(row.type));
}

int64_t TileRoutine::reserve(int64_t row_bytes, int rows) {
  return std::exchange(workspace_bytes, workspace_bytes + ceil_div(row_bytes * rows, 64) * 64);
}

void TileRoutine::assign_buffers() {
  std::map<int, int> last_reader;
  for (int id : steps) {
    for (int operand : body[id].operands) last_reader[values[operand].owner] = id;
  }
  for (int id : results()) last_reader[values[id].owner] = body.size();
  for (int id : uniform_steps) {
    const bool is_repeated = last_reader.erase(id) > 0 && !body[id].is_matrix();
    if (is_repeated) repeated.push_back(id);
    if (values[id].owner == id)
      values[id].buffer = reserve(values[id].bytes, is_repeated ? tile : 1);
  }

  std::map<int, std::vector<int64_t>> free_buffers;  // by the size of a row
  for (int id : steps) {
    Value& value = values[id];
    std::vector<int64_t>& free = free_buffers[value.bytes];
    if (value.owner == id && !value.is_left) {
      if (free.empty()) free.push_back(reserve(value.bytes, tile));
      value.buffer = free.back();
      free.pop_back();
    }
    for (const auto& [read, reader] : last_reader) {
      if (reader == id && !values[read].is_left)
        free_buffers[values[read].bytes].push_back(values[read].buffer);
    }
  }
}

}  // namespace ortweld::cpu
