#include "cpu/machine.h"

#include <algorithm>
#include <utility>

#include "cpu/partition.h"
#include "cpu/strided.h"

namespace ortweld::cpu {
namespace {

// Has the next block arrive while this one is computed.
void prefetch_after(const char* block, int bytes) {
  for (int k = bytes; k < 2 * bytes; k += 64) __builtin_prefetch(block + k, 0, 2);
}

// For an input that is one value to each line, or one line for all: a number that is the same for
// blocks that read the same elements.
std::optional<int64_t> pattern_of(const Shape& sizes, const Strides& strides, int64_t start,
                                  int n) {
  const int64_t line = start / sizes.back(), column = start % sizes.back();
  if (strides.back() == 0 && column + n <= sizes.back()) return line;
  if (sizes.rank() == 2 && strides[0] == 0) return column;
  return std::nullopt;
}

// Saves the registers of a side's captures, which the caller then points elsewhere.
class Rebinding {
 public:
  Rebinding(const char** registers, const Side& side) : registers_(registers), side_(side) {
    for (int id : side.captures) originals_.push_back(registers[id]);
  }
  ~Rebinding() {
    for (size_t k = 0; k < originals_.size(); ++k) registers_[side_.captures[k]] = originals_[k];
  }

  template <class Place>
  void point(Place&& place) {
    for (size_t k = 0; k < originals_.size(); ++k) {
      registers_[side_.captures[k]] = place(side_.captures[k], originals_[k]);
    }
  }

 private:
  const char** registers_;
  const Side& side_;
  std::vector<const char*> originals_;
};

}  // namespace

char* thread_workspace(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines.resize(ceil_div(bytes, sizeof(Line)));
  return lines.data()->bytes;
}

Machine::Machine(const Sweep& sweep, int longest)
    : sweep_(sweep),
      routine_(sweep.routine),
      program_(routine_.program),
      workspace_(thread_workspace(routine_.workspace_bytes)) {
  for (int id : routine_.uniform_steps) {
    const Instruction& instruction = program_[id];
    char* buffer = destination(id);
    if (instruction.kind == Kind::constant || instruction.kind == Kind::reduce) {
      const uint64_t bits = instruction.kind == Kind::reduce ? sweep.reduced[id] : instruction.bits;
      memcpy(buffer, &bits, sizeof(bits));
      registers_[id] = buffer;
    } else {
      evaluate(id, 1);
    }
    visit_bits(wide_type(instruction.type), [&](auto tag) {
      memcpy(&tag, registers_[id], sizeof(tag));
      std::fill_n(reinterpret_cast<decltype(tag)*>(buffer), longest, tag);
    });
    registers_[id] = buffer;
  }
}

char* Machine::destination(int id) const {
  const Routine::Value& value = routine_.values[id];
  if (id == redirection_.id) return redirection_.place;
  if (value.output < 0) return workspace_ + value.buffer;
  return static_cast<char*>(sweep_.launch.outputs[value.output].data) + start_ * value.size;
}

void Machine::run_block(int64_t start, int n) {
  start_ = start;
  const Pass& pass = routine_.pass;
  run(pass.steps, n);
  for (size_t k = 0; pass.reduction < 0 && k < pass.results.size(); ++k) {
    const int id = pass.results[k];
    const DType type = program_[id].type;
    const int size = is_narrow(type) ? size_of(type) : routine_.values[id].size;
    char* out = static_cast<char*>(sweep_.launch.outputs[k].data) + start * size;
    if (routine_.is_heavy) prefetch_after(out, n * size);
    if (is_narrow(type)) {
      simd().elementwise.narrow(type)(out, registers_[id], nullptr, nullptr, n);
    } else if (out != registers_[id]) {
      memcpy(out, registers_[id], n * size);
    }
  }
}

void Machine::run(const std::vector<int>& steps, int n) {
  for (int id : steps) {
    if (routine_.uniform[id]) continue;
    if (program_[id].has_sides()) {
      select(id, n);
    } else {
      evaluate(id, n);
    }
  }
}

void Machine::evaluate(int id, int n) {
  const std::vector<int>& operands = program_[id].operands;
  if (operands.empty()) return load(id, n);
  const char* first = registers_[operands[0]];
  if (const Formula* formula = routine_.values[id].formula) {
    first = destination(id);
    cpu::evaluate(*formula, registers_, destination(id), n);
  } else if (const BlockLoop loop = routine_.values[id].loop) {
    char* out = destination(id);
    loop(out, first, registers_[operands[operands.size() / 2]], registers_[operands.back()], n);
    first = out;
  }
  registers_[id] = first;
}

void Machine::load(int id, int n) {
  const BlockLoop widen = routine_.values[id].loop;
  registers_[id] = stored_block(id, n);
  if (widen == nullptr) return;
  widen(destination(id), registers_[id], nullptr, nullptr, n);
  registers_[id] = destination(id);
}

// An input's elements for this block: in place if they lie together, and otherwise gathered.
const char* Machine::stored_block(int id, int n) {
  const Routine::Value& value = routine_.values[id];
  const int position = program_[id].number;
  const Tensor& input = sweep_.launch.inputs[position];
  const char* stored = static_cast<const char*>(input.data);
  if (routine_.uniform[id]) return stored;
  if (sweep_.dense[position]) {
    const int size = value.loop ? size_of(input.type) : value.size;
    if (routine_.is_heavy) prefetch_after(stored + start_ * size, n * size);
    return stored + start_ * size;
  }
  const std::vector<int>& inputs = routine_.pass.inputs;
  const Strides& strides =
      sweep_.layout.strides[std::ranges::find(inputs, position) - inputs.begin()];
  char* gathered = value.loop ? workspace_ + value.staging : destination(id);
  const std::optional<int64_t> pattern = pattern_of(sweep_.layout.sizes, strides, start_, n);
  if (pattern && repeated_.id.value_or(id) == id) {
    if (repeated_.id && repeated_.pattern == *pattern) return repeated_.elements;
    repeated_.id = id;
    repeated_.pattern = *pattern;
    gathered = repeated_.elements;
  }
  copy_strided(input.type, stored, sweep_.layout.sizes, strides, {start_, start_ + n}, gathered);
  return gathered;
}

void Machine::select(int id, int n) {
  const Instruction& instruction = program_[id];
  const int condition = instruction.operands[0];
  const auto* flags = reinterpret_cast<const Bool*>(registers_[condition]);
  char* out = destination(id);

  const bool agrees = routine_.uniform[condition] || (instruction.strategy != Strategy::predicate &&
                                                      memcmp(flags, flags + 1, n - 1) == 0);
  if (agrees) {
    run_side(id, side_for(flags[0] != 0), n, out);
  } else if (instruction.strategy == Strategy::branch) {
    select_by_runs(id, n, out);
  } else if (instruction.strategy == Strategy::compact) {
    select_compacted(id, n, out);
  } else {
    for (const Side& side : routine_.pass.sides.at(id)) run(side.steps, n);
    return evaluate(id, n);
  }
  registers_[id] = out;
}

// Runs one side on the whole block, with its result going to `out`.
void Machine::run_side(int id, Which side, int n, char* out) {
  const int result = result_of(program_[id], side);
  const Redirection outer = std::exchange(redirection_, {result, out});
  run(routine_.pass.sides.at(id)[side].steps, n);
  redirection_ = outer;
  if (registers_[result] != out) memcpy(out, registers_[result], n * routine_.values[id].size);
}

// A plain if/else per element, with neighbours that agree taken together.
void Machine::select_by_runs(int id, int n, char* out) {
  const std::vector<int>& operands = program_[id].operands;
  const char* flags = registers_[operands[0]];
  const int size = routine_.values[id].size;
  for (Which k : kBothSides) {
    const Side& side = routine_.pass.sides.at(id)[k];
    Rebinding captures(registers_, side);
    for (int begin = 0, end; begin < n; begin = end + 1) {
      end = begin;
      while (end < n && side_for(flags[end] != 0) == k) ++end;
      if (end == begin) continue;
      captures.point(
          [&](int read, const char* all) { return all + begin * routine_.values[read].size; });
      run(side.steps, end - begin);
      memcpy(out + begin * size, registers_[result_of(program_[id], k)], (end - begin) * size);
    }
  }
}

// Packs each side's elements together, so that its loops run full and on nothing else.
void Machine::select_compacted(int id, int n, char* out) {
  const std::vector<int>& operands = program_[id].operands;
  Partition partition(registers_[operands[0]], n);
  const bool mostly_true = partition.count(kIfTrue) >= partition.count(kIfFalse);
  for (Which k : {side_for(mostly_true), side_for(!mostly_true)}) {
    // Flags that differ as bytes, such as 1 and 255, can all be true.
    if (partition.count(k) == 0) continue;
    const Side& side = routine_.pass.sides.at(id)[k];
    if (partition.is_nearly_all(k)) {
      run_side(id, k, n, out);
      continue;
    }
    Rebinding captures(registers_, side);
    captures.point([&](int read, const char* all) -> const char* {
      if (routine_.uniform[read]) return all;
      char* packed = workspace_ + routine_.packed.at({id, read});
      partition.pack(k, wide_type(program_[read].type), packed, all);
      return packed;
    });
    run(side.steps, partition.count(k));
    partition.unpack(k, wide_type(program_[id].type), out, registers_[result_of(program_[id], k)]);
  }
}

}  // namespace ortweld::cpu
