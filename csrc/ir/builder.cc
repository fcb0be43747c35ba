#include "ir/builder.h"

#include <algorithm>
#include <cctype>

#include "ir/verifier.h"

namespace ortweld::ir {

Size Builder::size(std::string_view name) {
  constexpr size_t kLongest = 32;
  const auto is_plain = [](unsigned char c) { return c < 128 && std::isalnum(c); };
  const bool is_name = !name.empty() && name.size() <= kLongest && name[0] > '9' &&
                       std::ranges::all_of(name, is_plain);
  if (!is_name) fail("bad size ", excerpt(name));
  std::vector<std::string>& names = program_.size_names;
  const int number = int(std::ranges::find(names, name) - names.begin());
  require(number < kMaxLength, "more than ", kMaxLength, " names of sizes");
  if (number == std::ssize(names)) names.emplace_back(name);
  return Size::named(number);
}

int Builder::append(Instruction instruction) {
  verify(instruction, program_);
  instruction.type = shapes_.infer(instruction, program_.instructions);
  program_.instructions.push_back(std::move(instruction));
  return program_.size() - 1;
}

int Builder::add(Instruction instruction) {
  if (instruction.is_input()) return append(std::move(instruction));
  if (const auto found = known_.find(instruction); found != known_.end()) return found->second;
  const int id = append(instruction);
  known_.emplace(std::move(instruction), id);
  return id;
}

int Builder::input(Type type) { return add({Kind::input, std::move(type)}); }

int Builder::sizes(Sizes sizes, bool is_open) {
  return add({Kind::sizes, {DType::i64, std::move(sizes), is_open}});
}

int Builder::constant(DType type, double number) {
  require(is_floating(type), "a constant of ", type, " must be an integer");
  const uint64_t bits = visit_type(type, [&](auto tag) -> uint64_t {
    using T = decltype(tag);
    return bit_cast<BitsOf<Wide<T>>>(Wide<T>(op::cast<T>(number)));
  });
  return add({.kind = Kind::constant, .type = {type}, .bits = bits});
}

int Builder::integer(DType type, int64_t number) {
  require(type == DType::i32 || type == DType::i64 || type == DType::boolean, "a constant of ",
          type, " must be a float");
  require(type != DType::boolean || number == 0 || number == 1, "a bool is 0 or 1");
  require(type != DType::i32 || number == int32_t(number), "bad number ", number);
  const uint64_t bits = type == DType::i64 ? uint64_t(number) : uint32_t(number);
  return add({.kind = Kind::constant, .type = {type}, .bits = bits});
}

int Builder::apply(Opcode opcode, std::vector<int> operands) {
  Instruction instruction = moving(Kind::apply, std::move(operands));
  instruction.opcode = opcode;
  if (info_of(opcode).gives_bool) instruction.type.element = DType::boolean;
  return add(std::move(instruction));
}

int Builder::cast(int value, DType type, bool saturate) {
  if (this->type(value).element == type && !saturate) return value;
  return add({.kind = Kind::cast, .type = {type}, .operands = {value}, .saturate = saturate});
}

int Builder::select(int condition, int a, int b, Strategy strategy) {
  Instruction instruction{Kind::select, {type(a).element}, {condition, a, b}};
  instruction.strategy = strategy;
  return add(std::move(instruction));
}

int Builder::condition(int condition, int a, int b) {
  return add({Kind::condition, {type(a).element}, {condition, a, b}});
}

int Builder::reshape(int value, Sizes sizes) {
  const Type target{type(value).element, std::move(sizes), false};
  const Type& source = type(value);
  const auto is_kept = [](const Size& to, const Size& from) {
    return !to.is_known() || to == from;
  };
  const bool solves_for_one = std::ranges::count(target.sizes, Size::unknown()) <= 1;
  if (!source.is_open && solves_for_one && std::ranges::equal(target.sizes, source.sizes, is_kept))
    return value;
  return add({Kind::reshape, target, {value}});
}

int Builder::reshape_like(int value, int other) {
  return add(moving(Kind::reshape, {value, other}));
}

int Builder::claim(int value, Sizes leading) {
  return add({Kind::reshape, {type(value).element, std::move(leading)}, {value, value}});
}

int Builder::broadcast(int value, Sizes sizes) {
  const Type target{type(value).element, std::move(sizes), false};
  return target == type(value) ? value : add({Kind::broadcast, target, {value}});
}

int Builder::broadcast_with(int value, int other) {
  return add(moving(Kind::broadcast, {value, other}));
}

int Builder::transpose(int value, std::vector<int> axes) {
  const auto undoes = [&](const std::vector<int>& earlier) {
    for (size_t k = 0; k < axes.size(); ++k) {
      if (axes[earlier[k]] != int(k)) return false;
    }
    return true;
  };
  if (type(value).rank() == std::ssize(axes) && program_[value].kind == Kind::transpose &&
      undoes(program_[value].axes)) {
    return program_[value].operands[0];
  }
  Instruction instruction = moving(Kind::transpose, {value});
  instruction.axes = std::move(axes);
  return add(std::move(instruction));
}

int Builder::slice(int value, int axis, SliceRange range) {
  Instruction instruction = moving(Kind::slice, {value});
  instruction.axes = {axis};
  instruction.range = range;
  return add(std::move(instruction));
}

int Builder::concat(std::vector<int> pieces, int axis) {
  Instruction instruction = moving(Kind::concat, std::move(pieces));
  instruction.axes = {axis};
  return add(std::move(instruction));
}

int Builder::gather(int table, int index, int axis) {
  Instruction instruction = moving(Kind::gather, {table, index});
  if (axis != 0) instruction.axes = {axis};
  return add(std::move(instruction));
}

int Builder::scatter(std::vector<int> operands, ScatterMode mode, int axis) {
  Instruction instruction = moving(Kind::scatter, std::move(operands));
  instruction.scatter = mode;
  if (axis != 0) instruction.axes = {axis};
  return add(std::move(instruction));
}

int Builder::reduce(int value, Fold fold, std::optional<int> axis) {
  Instruction instruction = moving(Kind::reduce, {value});
  instruction.fold = fold;
  if (axis) instruction.axes = {*axis};
  return add(std::move(instruction));
}

int Builder::dot(int rows, int matrix) { return add({Kind::dot, {DType::f32}, {rows, matrix}}); }

int Builder::grouped_dot(int rows, int matrices, int groups) {
  return add({Kind::dot, {DType::f32}, {rows, matrices, groups}});
}

int Builder::scan(int extent, int axis) {
  return add({Kind::scan, {DType::i64}, {extent}, {axis}});
}

// Two states that start alike are still two.
int Builder::state(int scan, int initial, Type type, bool is_condition) {
  Instruction instruction{Kind::state, std::move(type), {scan, initial}};
  if (is_condition) instruction.flags = {"while"};
  return append(std::move(instruction));
}

int Builder::item(int scan, int tensor, int axis, int64_t skipped, int64_t step) {
  return add({Kind::item, {type(tensor).element}, {scan, tensor}, {axis}, {skipped, step}});
}

int Builder::last(int state, int next) { return add(moving(Kind::last, {state, next})); }

int Builder::stack(int scan, int value, int axis, bool is_reversed) {
  Instruction instruction{Kind::stack, {type(value).element}, {scan, value}, {axis}};
  if (is_reversed) instruction.flags = {"reverse"};
  return add(std::move(instruction));
}

int Builder::emit(Kind kind, std::vector<int> operands, std::vector<int64_t> numbers) {
  Instruction instruction = moving(kind, std::move(operands));
  if (instruction.is_product()) instruction.type.element = DType::f32;
  if (kind == Kind::argtopk || kind == Kind::nonzero) instruction.type.element = DType::i64;
  instruction.numbers = std::move(numbers);
  return add(std::move(instruction));
}

const Type& Builder::type(int id) const {
  require(id >= 0 && id < program_.size(), "%", id, " is not defined yet");
  return program_[id].type;
}

Program Builder::finish(std::vector<int> outputs) const {
  Program program = program_;
  program.outputs = std::move(outputs);
  verify_outputs(program);
  return program;
}

Instruction Builder::moving(Kind kind, std::vector<int> operands) const {
  require(!operands.empty(), "an instruction lacks its operands");
  const DType element = type(operands[0]).element;
  return {kind, {element}, std::move(operands)};
}

}  // namespace ortweld::ir
