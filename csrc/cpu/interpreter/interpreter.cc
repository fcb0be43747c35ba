#include "cpu/interpreter/interpreter.h"

#include <algorithm>
#include <utility>

#include "cpu/batch.h"
#include "cpu/interpreter/partition.h"
#include "cpu/tile_memory.h"

namespace ortweld::cpu {
namespace {

char* thread_workspace(size_t bytes) {
  thread_local TileMemory memory;
  return memory.reserve(bytes);
}

// In so few rows, a call for each column would take longer than moving its elements.
constexpr int kFewRows = 8;

void move_elements(const Runs& runs, DType type, const char* row, char* out) {
  visit_type(type, [&](auto tag) {
    constexpr size_t kSize = sizeof(tag);
    for (const auto [to, from] : runs.firsts) memcpy(out + to * kSize, row + from * kSize, kSize);
  });
}

bool are_all_equal(const int64_t* rows, int n) {
  return rows[0] == rows[n - 1] && std::equal(rows + 1, rows + n, rows);
}

// Saves the places of a side's captures, which the caller then points elsewhere.
class Rebinding {
 public:
  Rebinding(const char** rows, const Side& side) : rows_(rows), side_(side) {
    for (int id : side.captures) originals_.push_back(rows[id]);
  }
  ~Rebinding() {
    point([](int, const char* original) { return original; });
  }

  template <class Place>
  void point(Place&& place) {
    for (size_t k = 0; k < originals_.size(); ++k)
      rows_[side_.captures[k]] = place(side_.captures[k], originals_[k]);
  }

 private:
  const char** rows_;
  const Side& side_;
  std::vector<const char*> originals_;
};

}  // namespace

Interpreter::Interpreter(const Bytecode& code, TileIo& io, int longest, size_t extra_bytes)
    : code_(code), graph_(code.graph), io_(io) {
  const size_t tables = code.workspace_bytes + extra_bytes;
  workspace_ = thread_workspace(tables + graph_.size() * (2 * sizeof(char*) + sizeof(int64_t)));
  places_ = reinterpret_cast<char**>(workspace_ + tables);
  rows_ = const_cast<const char**>(places_ + graph_.size());
  masks_ = reinterpret_cast<int64_t*>(rows_ + graph_.size());
  std::fill_n(masks_, graph_.size(), Operands::kWholeTile);
  for (int id = 0; id < graph_.size(); ++id) places_[id] = workspace_ + graph_[id].buffer;
  run_steps(code.uniform_steps, 1);
  for (int id : code.uniform_steps) {
    if (graph_[id].fills_tile) fill_tile(id, longest);
  }
}

void Interpreter::fill_tile(int id, int n) {
  const Value& value = graph_[id];
  char* buffer = places_[id];
  memmove(buffer, rows_[id], value.row_bytes());
  rows_[id] = buffer;
  if (value.period != 0) masks_[id] = value.period - 1;
  const Block copies{buffer, value.type, value.copies(n) - 1, value.width, 0, 1};
  simd_.blocks.copy(copies, buffer + value.row_bytes(), value.width);
}

void Interpreter::run(int n, char* const* targets) {
  targets_ = targets;
  for (int output : graph_.results) {
    char* target = *targets++;
    const int id = graph_[output].operands[0];
    places_[id] = target && !graph_[id].is_padded ? target : workspace_ + graph_[id].buffer;
  }
  run_steps(code_.steps, n);
}

TableRows Interpreter::table_rows(int id, int n) {
  const Value& value = graph_[id];
  if (const char* dense = rows_[id])
    return {dense, kCounting.data(), value.row_bytes(), dense == workspace_ + value.buffer};
  TableRows rows = io_.locate(value, n, nullptr);
  if (rows.rows == nullptr) rows.rows = kCounting.data();
  return rows;
}

void Interpreter::run_steps(const std::vector<int>& steps, int n) {
  const Value* values = graph_.values.data();
  for (int id : steps) {
    const Value& value = values[id];
    const auto step = [&](const auto& operation) {
      return execute(operation, value, n, places_[id]);
    };
    rows_[id] = std::visit(step, value.operation);
  }
}

const char* Interpreter::execute(const Constant& constant, const Value&, int, char* out) {
  memcpy(out, &constant.bits, sizeof(constant.bits));
  return out;
}

const char* Interpreter::execute(const Load& load, const Value& value, int n, char* out) {
  if (load.stays_in_table) return nullptr;
  const TableRows from = io_.locate(value, n, out);
  int64_t& mask = masks_[&value - graph_.values.data()];
  mask = Operands::kWholeTile;
  if (from.rows == nullptr) return from.table;
  // A sorted index names one row many times over, as for the graphs of a batch.
  if (value.period != 0 && are_all_equal(from.rows, n)) {
    mask = value.period - 1;
    n = value.copies(n);
  }
  const int size = value.element_bytes;
  const int row_bytes = int(value.row_bytes());
  if (load.columns.empty()) simd_.tiles.gather(out, row_bytes, from, n, row_bytes);
  char* to = out;
  for (const auto [first, count] : load.columns) {
    const TableRows columns{from.table + first * size, from.rows, from.stride};
    simd_.tiles.gather(to, row_bytes, columns, n, count * size);
    to += count * size;
  }
  return out;
}

const char* Interpreter::execute(const Lookup& lookup, const Value& value, int n, char* out) {
  const Value& entries = graph_[value.operands[0]];
  const IndexArray index{operand(value, 0), entries.type == DType::i64};
  const RowSource table = io_.table(lookup.source);
  const int64_t bytes = value.row_bytes() / entries.width;
  for (int k = 0; k < n * entries.width; ++k) {
    const int64_t row = normalize(index[k], table.rows);
    if (row < 0) fail_on_index(index[k], table.rows);
    memcpy(out + k * bytes, static_cast<const char*>(table.data) + row * bytes, bytes);
  }
  return out;
}

const char* Interpreter::execute(const Output& output, const Value& value, int n, char*) {
  char* target = targets_[output.number];
  if (target == nullptr) {
    io_.take(output.number, table_rows(value.operands[0], n), n);
  } else if (target != operand(value, 0)) {
    memcpy(target, operand(value, 0), n * value.row_bytes());
  }
  return nullptr;
}

const char* Interpreter::execute(const Apply& apply, const Value& value, int n, char* out) {
  const char* operands[3] = {};
  for (size_t k = 0; k < value.operands.size(); ++k) operands[k] = operand(value, k);
  apply.loop(out, operands[0], operands[1], operands[2], n * value.width);
  return out;
}

const char* Interpreter::execute(const Convert& convert, const Value& value, int n, char* out) {
  convert.loop(out, operand(value, 0), nullptr, nullptr, n * value.width);
  return out;
}

const char* Interpreter::execute(const Formula& formula, const Value& value, int n, char* out) {
  simd_.formulas.run(formula, operands_of(value), out, n * value.width);
  return out;
}

const char* Interpreter::execute(const Move& move, const Value& value, int n, char* out) {
  if (move.shuffle) {
    simd_.formulas.shuffle(*move.shuffle, operands_of(value), out, n * value.width);
    return out;
  }
  const int size = value.element_bytes;
  for (size_t k = 0; k < move.runs.size(); ++k) {
    const Runs& runs = move.runs[k];
    const int width = graph_[value.operands[k]].width;
    if (runs.length == 1 && n < kFewRows) {
      for (int row = 0; row < n; ++row)
        move_elements(runs, value.type, operand(value, k) + row * width * size,
                      out + row * value.row_bytes());
      continue;
    }
    for (const auto [to, from] : runs.firsts) {
      const char* first = operand(value, k) + from * size;
      if (runs.repeats && runs.length > 1) {
        simd_.blocks.copy({first, value.type, n, runs.length, width, 0}, out + to * size,
                          value.width);
      } else {
        const TableRows rows{first, kCounting.data(), width * size, true};
        simd_.tiles.gather(out + to * size, value.row_bytes(), rows, n, runs.length * size);
      }
    }
  }
  return out;
}

const char* Interpreter::execute(const Deinterleave& lines, const Value& value, int n, char* out) {
  const int count = value.width / lines.slices;
  const int64_t row_bytes = graph_[value.operands[0]].row_bytes();
  const char* first = operand(value, 0) + lines.first * value.element_bytes;
  for (int row = 0; row < n; ++row) {
    const Block slices{first + row * row_bytes, value.type, lines.slices, count, 1, lines.step};
    simd_.blocks.copy(slices, out + row * value.row_bytes(), count);
  }
  return out;
}

const char* Interpreter::execute(const Reduce& reduce, const Value& value, int n, char* out) {
  const AroundAxis& around = reduce.around;
  reduce.loop(out, operand(value, 0), n * around.outer, around.length, around.inner);
  return out;
}

const char* Interpreter::execute(const Dot& dot, const Value& value, int n, char* out) {
  simd_.tiles.dot(reinterpret_cast<float*>(out), table_rows(value.operands[0], n),
                  table_rows(value.operands[1], n), n, dot.around.outer, dot.around.length);
  return out;
}

const char* Interpreter::execute(const Sample& sample, const Value& value, int n, char* out) {
  const auto coordinate = [&](int k) { return reinterpret_cast<const float*>(operand(value, k)); };
  io_.sample(sample, value.width / sample.channels, coordinate(0), coordinate(1), n,
             reinterpret_cast<float*>(out));
  return out;
}

const char* Interpreter::execute(const PackMatrix& pack, const Value& value, int, char* out) {
  const Block matrix{operand(value, 0), DType::bf16, pack.depth, pack.columns, pack.columns, 1};
  pack.microkernel->pack_right(matrix, out);
  return out;
}

const char* Interpreter::execute(const MatMul& product, const Value& value, int n, char* out) {
  const int depth = product.depth, columns = product.columns;
  const int count = n * (value.width / columns);
  const auto* left = reinterpret_cast<const float*>(operand(value, 0));
  const char* right = operand(value, 1);
  auto* results = reinterpret_cast<float*>(out);
  if (!product.microkernel) {
    simd_.matmul.small(results, left, reinterpret_cast<const float*>(right), count, depth, columns,
                       reinterpret_cast<float*>(workspace_ + value.scratch));
    return out;
  }

  const Microkernel& microkernel = *product.microkernel;
  const BlockLoop narrow = simd_.elementwise.narrow(DType::bf16);
  char* narrowed = workspace_ + value.scratch;
  char* packed = narrowed + product.factor_bytes();
  char* sums = packed + product.factor_bytes();
  const int64_t stride = product.sums_stride();
  microkernel.begin();
  for (int first = 0; first < count; first += MatMul::kBlockRows) {
    const int rows = lesser(MatMul::kBlockRows, count - first);
    narrow(narrowed, left + first * depth, nullptr, nullptr, rows * depth);
    microkernel.pack_left({narrowed, DType::bf16, rows, depth, depth, 1}, packed);
    float* to = results + first * columns;
    const bool is_whole = rows == MatMul::kBlockRows && stride == columns;
    microkernel.multiply({packed, right, rows, depth, columns,
                          is_whole ? to : reinterpret_cast<float*>(sums), stride, false});
    if (is_whole) continue;
    simd_.blocks.copy({sums, DType::f32, rows, columns, stride, 1}, reinterpret_cast<char*>(to),
                      columns);
  }
  microkernel.end();
  return out;
}

// Only a flat program's selects have a strategy, so below a row is an element.
const char* Interpreter::execute(const Select& select, const Value& value, int n, char* out) {
  const char* flags = operand(value, 0);
  if (select.strategy && !value.is_uniform) {
    const bool agrees =
        graph_[value.operands[0]].is_uniform ||
        (select.strategy != Strategy::predicate && memcmp(flags, flags + 1, n - 1) == 0);
    if (agrees) {
      run_side(value, side_for(flags[0] != 0), n, out);
      return out;
    }
    if (select.strategy == Strategy::branch) {
      select_by_runs(value, n, out);
      return out;
    }
    if (select.strategy == Strategy::compact) {
      select_compacted(value, n, out);
      return out;
    }
    for (const Side& side : select.sides) run_steps(side.steps, n);
  }
  select.loop(out, flags, operand(value, 1), operand(value, 2), n * value.width);
  return out;
}

// Runs one side on the whole tile, with its result computed in the select's place.
void Interpreter::run_side(const Value& select, Which side, int n, char* out) {
  const int result = select.operands[1 + side];
  char* const own_place = std::exchange(places_[result], out);
  run_steps(select.as<Select>()->sides[side].steps, n);
  places_[result] = own_place;
  if (rows_[result] != out) memcpy(out, rows_[result], n * select.element_bytes);
}

// A plain if/else per element, with neighbours that agree taken together.
void Interpreter::select_by_runs(const Value& select, int n, char* out) {
  const char* flags = operand(select, 0);
  const int size = select.element_bytes;
  for (Which k : kBothSides) {
    const Side& side = select.as<Select>()->sides[k];
    Rebinding captures(rows_, side);
    for (int begin = 0, end; begin < n; begin = end + 1) {
      end = begin;
      while (end < n && side_for(flags[end] != 0) == k) ++end;
      if (end == begin) continue;
      captures.point(
          [&](int id, const char* all) { return all + begin * graph_[id].element_bytes; });
      run_steps(side.steps, end - begin);
      memcpy(out + begin * size, operand(select, 1 + k), (end - begin) * size);
    }
  }
}

// Packs each side's elements together, so that its loops run full and on nothing else.
void Interpreter::select_compacted(const Value& select, int n, char* out) {
  Partition partition(operand(select, 0), n);
  const bool mostly_true = partition.count(kIfTrue) >= partition.count(kIfFalse);
  for (Which k : {side_for(mostly_true), side_for(!mostly_true)}) {
    // Flags that differ as bytes, such as 1 and 255, can all be true.
    if (partition.count(k) == 0) continue;
    if (partition.is_nearly_all(k)) {
      run_side(select, k, n, out);
      continue;
    }
    const Side& side = select.as<Select>()->sides[k];
    char* packed = workspace_ + select.scratch;
    Rebinding captures(rows_, side);
    captures.point([&](int id, const char* all) {
      partition.pack(k, graph_[id].type, packed, all);
      return std::exchange(packed, packed + code_.tile * graph_[id].element_bytes);
    });
    run_steps(side.steps, partition.count(k));
    partition.unpack(k, select.type, out, operand(select, 1 + k));
  }
}

}  // namespace ortweld::cpu
