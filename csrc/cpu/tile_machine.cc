#include "cpu/tile_machine.h"

#include <algorithm>
#include <numeric>

#include "cpu/indices.h"
#include "cpu/machine.h"

namespace ortweld::cpu {
namespace {

constexpr int kRowsPerSource = Batch::kCapacity + kLookAhead;

// Whether the batch's rows lie in the tensor one after another, from its first slot on.
bool is_dense(const Addressing& at, int64_t rows, const StageJob& job, const Batch& batch) {
  if (at.access == Access::slot) return true;
  return at.access == Access::position && !batch.is_planned && rows == job.count;
}

}  // namespace

void look_up(const StageJob& job, const Addressing& at, int64_t limit, const Batch& batch,
             int64_t* rows) {
  const int n = batch.size;
  const int64_t* positions = batch.positions;
  if (at.access == Access::owner) {
    std::copy_n(batch.owners, n, rows);
  } else if (at.access == Access::indexed) {
    const RowIndex& index = job.indices[at.index];
    const int64_t step = index.length == 1 ? 0 : 1;
    const bool is_run = step == 1 && !batch.is_planned;
    visit_index(index.entries, [=](const auto* entries) {
      const auto row = [=](int64_t entry) { return entry + (entry >> 63 & limit); };
      if (is_run) {
        std::transform(entries + positions[0], entries + positions[0] + n, rows, row);
      } else {
        for (int k = 0; k < n; ++k) rows[k] = row(entries[positions[k] * step]);
      }
    });
  } else if (at.every > 1) {
    for (int k = 0; k < n; ++k) rows[k] = positions[k] / at.every;
  } else {
    for (int k = 0; k < n; ++k) rows[k] = lesser(positions[k], limit - 1);
  }
}

TileMachine::TileMachine(const TileRoutine& routine, const StageJob& job)
    : routine_(routine),
      body_(routine.body),
      job_(job),
      workspace_(thread_workspace(routine.workspace_bytes +
                                  job.sources.size() * kRowsPerSource * sizeof(int64_t))),
      registers_(body_.size()) {
  compute_uniform_values();
}

int64_t* TileMachine::rows_of(int source) const {
  return reinterpret_cast<int64_t*>(workspace_ + routine_.workspace_bytes) +
         source * kRowsPerSource;
}

void TileMachine::compute_uniform_values() {
  for (int id : routine_.uniform_steps) {
    const RowInstruction& row = body_[id];
    const int bytes = routine_.values[id].bytes;
    if (row.kind == Kind::constant) {
      memcpy(buffer_of(id), &row.bits, bytes);
    } else if (row.kind == Kind::load) {
      widen(id, static_cast<const char*>(job_.sources[row.number].data), 1);
      if (row.is_matrix()) continue;
      memmove(buffer_of(id), registers_[id], bytes);
    } else {
      evaluate(id, 1);
      continue;
    }
    registers_[id] = buffer_of(id);
  }
  for (int id : routine_.steps) {
    const TileRoutine::Value& value = routine_.values[id];
    if (value.multiplier == nullptr) continue;
    const RowInstruction& matrix = body_[body_[id].operands[1]];
    const auto* data = static_cast<const char*>(job_.sources[matrix.number].data);
    value.multiplier->pack_right(
        {data, DType::bf16, matrix.shape[0], matrix.shape[1], matrix.shape[1], 1},
        workspace_ + value.packed_matrix);
  }
  for (int id : routine_.repeated) {
    const int64_t row = routine_.values[id].bytes,
                  all = row * lesser<int64_t>(routine_.tile, job_.count);
    for (int64_t done = row; done < all; done *= 2) {
      memcpy(buffer_of(id) + done, buffer_of(id), lesser(done, all - done));
    }
  }
}

void TileMachine::run(const Batch& batch, const Sink& sink) {
  for (int id : routine_.looked_up) {
    const RowInstruction& row = body_[id];
    const int64_t limit = job_.sources[row.number].rows;
    if (is_dense(row.at, limit, job_, batch)) continue;
    int64_t* rows = rows_of(row.number);
    look_up(job_, row.at, limit, batch, rows);
    std::fill_n(rows + batch.size, kLookAhead, 0);
  }
  for (int first = 0; first < batch.size; first += routine_.tile) {
    const int n = lesser(routine_.tile, batch.size - first);
    for (int id : routine_.steps) {
      if (body_[id].kind == Kind::load) {
        load(id, batch, first, n);
      } else if (routine_.values[id].is_dot) {
        dot(id, batch, first, n);
      } else {
        evaluate(id, n);
      }
    }
    for (size_t k = 0; k < body_.stores.size(); ++k) {
      if (body_.stores[k].scatters()) {
        sink(k, first, n);
      } else {
        write(k, batch, first, n);
      }
    }
  }
}

GatheredRows TileMachine::gathered(const TileRoutine::Shortcut& shortcut, int first) const {
  const int source = body_[shortcut.load].number;
  GatheredRows rows{job_.sources[source].data, rows_of(source) + first, nullptr, 1};
  if (shortcut.scale) {
    rows.scales = registers_[*shortcut.scale];
    rows.heads = routine_.values[*shortcut.scale].width;
  }
  return rows;
}

void TileMachine::evaluate(int id, int n) {
  const TileRoutine::Value& value = routine_.values[id];
  const std::vector<int>& operands = body_[id].operands;
  if (value.owner != id) {
    registers_[id] = registers_[value.owner];
    return;
  }
  char* out = buffer_of(id);
  if (value.formula) {
    cpu::evaluate(*value.formula, registers_.data(), out, n * value.width);
  } else if (value.loop) {
    value.loop(out, registers_[operands[0]], registers_[operands[operands.size() / 2]],
               registers_[operands.back()], n * value.width);
  } else if (body_[id].kind == Kind::matmul) {
    multiply(id, n);
  } else if (value.fold) {
    const AroundAxis& around = value.around;
    value.fold(out, registers_[operands[0]], n * around.outer, around.length, around.inner);
  } else {
    for (size_t k = 0; k < operands.size(); ++k)
      value.move(out, registers_[operands[k]], n, value.runs[k]);
  }
  registers_[id] = out;
}

void TileMachine::multiply(int id, int n) {
  const TileRoutine::Value& value = routine_.values[id];
  const std::vector<int>& operands = body_[id].operands;
  const int depth = int(body_[operands[1]].shape[0]), width = int(body_[operands[1]].shape[1]);
  const int count = n * (value.width / width);
  const auto floats = [&](int k) {
    return reinterpret_cast<const float*>(registers_[operands[k]]);
  };
  float* out = reinterpret_cast<float*>(buffer_of(id));
  if (!value.multiplier) return simd().matmul.small(out, floats(0), floats(1), count, depth, width);

  const Multiplier& multiplier = *value.multiplier;
  const auto [narrow, left, sums] = routine_.product_space;
  const BlockLoop narrowing = simd().elementwise.narrow(DType::bf16);
  const int64_t stride = round_up(width, multiplier.column_unit);
  multiplier.begin();
  for (int first = 0; first < count; first += TileRoutine::kProductBlock) {
    const int rows = lesser(TileRoutine::kProductBlock, count - first);
    narrowing(workspace_ + narrow, floats(0) + first * depth, nullptr, nullptr, rows * depth);
    multiplier.pack_left({workspace_ + narrow, DType::bf16, rows, depth, depth, 1},
                         workspace_ + left);
    float* to = out + first * width;
    const bool is_whole = rows == TileRoutine::kProductBlock && stride == width;
    multiplier.multiply({workspace_ + left, workspace_ + value.packed_matrix, rows, depth, width,
                         is_whole ? to : reinterpret_cast<float*>(workspace_ + sums), stride,
                         false});
    if (is_whole) continue;
    simd().blocks.copy({workspace_ + sums, DType::f32, rows, width, stride, 1},
                       reinterpret_cast<char*>(to), width);
  }
  multiplier.end();
}

void TileMachine::load(int id, const Batch& batch, int first, int n) {
  const RowInstruction& row = body_[id];
  const TileRoutine::Value& value = routine_.values[id];
  const RowSource& source = job_.sources[row.number];
  const char* table = static_cast<const char*>(source.data);
  if (is_dense(row.at, source.rows, job_, batch)) {
    return widen(id, table + (batch.first_slot + first) * value.stored_bytes, n);
  }
  if (value.is_left) return;
  char* gathered = value.loop ? workspace_ + routine_.staging : buffer_of(id);
  simd().tiles.gather(gathered, table, rows_of(row.number) + first, n, value.stored_bytes);
  widen(id, gathered, n);
}

void TileMachine::dot(int id, const Batch& batch, int first, int n) {
  const auto factor = [&](int k) -> Factor {
    const int owner = routine_.values[body_[id].operands[k]].owner;
    const RowInstruction& row = body_[owner];
    if (routine_.values[owner].is_left) {
      const RowSource& source = job_.sources[row.number];
      if (!is_dense(row.at, source.rows, job_, batch))
        return {static_cast<const float*>(source.data), rows_of(row.number) + first};
    }
    return {reinterpret_cast<const float*>(registers_[owner]), nullptr};
  };
  const AroundAxis& around = routine_.values[id].around;
  simd().tiles.dot(reinterpret_cast<float*>(buffer_of(id)), factor(0), factor(1), n, around.outer,
                   around.length);
  registers_[id] = buffer_of(id);
}

void TileMachine::widen(int id, const char* stored, int n) {
  const TileRoutine::Value& value = routine_.values[id];
  registers_[id] = stored;
  if (value.loop == nullptr) return;
  value.loop(buffer_of(id), stored, nullptr, nullptr, n * value.width);
  registers_[id] = buffer_of(id);
}

void TileMachine::write(size_t k, const Batch& batch, int first, int n) {
  const Store& store = body_.stores[k];
  const int width = routine_.values[store.value].width, bytes = width * size_of(store.type);
  const char* rows = registers_[store.value];
  if (is_narrow(store.type)) {
    char* staged = workspace_ + routine_.staging;
    simd().elementwise.narrow(store.type)(staged, rows, nullptr, nullptr, n * width);
    rows = staged;
  }
  char* out = static_cast<char*>(job_.targets[k].data);
  if (is_dense(store.at, job_.count, job_, batch)) {
    memcpy(out + (batch.first_slot + first) * bytes, rows, n * bytes);
  } else {
    simd().tiles.place(out, rows, batch.positions + first, n, bytes);
  }
}

}  // namespace ortweld::cpu
