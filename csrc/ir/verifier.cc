#include "ir/verifier.h"

#include <algorithm>

#include "core/scatter_job.h"
#include "core/selection.h"

namespace ortweld::ir {
namespace {

void require_defined(int id, const Program& program) {
  require(id >= 0 && id < program.size(), "%", id, " is not defined yet");
}

void require_elements(int id, const Program& program) {
  require(program[id].kind != Kind::sizes, "%", id, " has sizes and no elements");
}

class Verifier {
 public:
  Verifier(const Instruction& instruction, const Program& program)
      : instruction_(instruction), program_(program), type_(instruction.type.element) {}

  void verify() const {
    parse_type(name_of(type_));
    for (int id : instruction_.operands) {
      require_defined(id, program_);
      require(!program_[id].is_selection(), "a '", program_[id].name(), "' can only be an output");
      require(!program_[id].leaves_scan(), "%", id, " can only be an output");
    }
    for (int axis : instruction_.axes) require(axis >= 0 && axis < kMaxRank, "bad axis ", axis);
    verify_kind();
  }

 private:
  void verify_kind() const {
    const size_t count = instruction_.operands.size();
    switch (instruction_.kind) {
      case Kind::input:
      case Kind::sizes:
      case Kind::constant:
        return require_operands({});
      case Kind::apply:
        return verify_opcode();
      case Kind::cast:
        return require_operands({operand(0)});
      case Kind::select:
      case Kind::condition:
        return require_operands({DType::boolean, type_, type_});
      case Kind::reshape:
      case Kind::broadcast:
        // A second operand lends only its shape.
        require(count == 1 || count == 2, instruction_.name(), " takes 1 or 2 operands");
        if (!instruction_.numbers.empty()) verify_onnx_reshape();
        return require_operand(0, type_);
      case Kind::transpose:
        return require_operands({type_});
      case Kind::slice:
        return verify_slice();
      case Kind::concat:
        return require_operands(std::vector(std::max<size_t>(count, 1), type_));
      case Kind::gather:
        return require_operands({type_, index_type(1)});
      case Kind::scatter:
        return verify_scatter();
      case Kind::reduce:
        return verify_reduce();
      case Kind::dot:
        return verify_product();
      case Kind::unsqueeze:
        require(instruction_.numbers.size() == 1, "unsqueeze takes one axis");
        return require_operands({type_});
      case Kind::crop:
        require(instruction_.numbers.size() == 2, "crop takes a start and an end");
        return require_operands({type_});
      case Kind::softmax:
        require(type_ == DType::f32, "softmax gives f32");
        return require_operands({type_});
      case Kind::conv:
        verify_window();
        return verify_product();
      case Kind::sample:
        require(type_ == DType::f32, "sample gives f32");
        require_numbers({{0, 1}, {0, 2}, {0, 1}});
        return require_operands({type_, type_});
      case Kind::topk:
      case Kind::argtopk:
        require(type_ == (instruction_.kind == Kind::topk ? DType::f32 : DType::i64),
                "topk gives f32, and argtopk i64");
        require_numbers({{1, kMaxSelected}, {0, 1}});
        return require_operands({DType::f32});
      case Kind::nonzero:
        require(type_ == DType::i64, "nonzero gives i64");
        require_numbers({});
        return require_operands({DType::boolean});
      case Kind::compact:
        require_flags({"clip", "number", "optional", "pad"}, 4);
        if (!instruction_.flags.contains("number"))
          return require_operands({type_, DType::boolean});
        require(type_ == DType::i64, "positions are numbered in i64");
        return require_operands({operand(0), DType::boolean});
      case Kind::masked_scatter:
        require_flags({"broadcast"}, 1);
        return require_operands({type_, type_, DType::boolean});
      case Kind::window:
        require(instruction_.numbers.size() == 1 && instruction_.numbers[0] > 0, "bad width");
        require_flags({"clamp", "wrap"}, 1);
        return require_operands({type_, index_type(1)});
      case Kind::take:
        require_flags({}, 0);
        require(count == 3 && program_[instruction_.operands[2]].kind == Kind::sizes,
                "take needs a table, an index and sizes");
        index_type(1);
        return require_operand(0, type_);
      case Kind::update_slice:
        require_flags({"add", "mul", "max", "min"}, is_reducible(type_) && !is_narrow(type_));
        return require_operands({type_, type_, DType::i64});
      case Kind::scan:
        require(!program_.has(Kind::scan), "a program has one scan at most");
        require(count == 1 && program_[instruction_.operands[0]].is_input() && type_ == DType::i64,
                "scan takes an input or sizes, and gives i64");
        return;
      case Kind::item:
        require_numbers({{0, INT32_MAX}, {-INT16_MAX, INT16_MAX}});
        require(instruction_.numbers[1] != 0, "an item's step cannot be 0");
        [[fallthrough]];
      case Kind::state:
        require_operands({DType::i64, type_});
        require_kind(0, Kind::scan);
        return require_kind(1, Kind::input);
      case Kind::last:
        require_operands({type_, type_});
        return require_kind(0, Kind::state);
      case Kind::stack:
        require_operands({DType::i64, type_});
        return require_kind(0, Kind::scan);
    }
  }

  void require_numbers(const std::vector<std::pair<int, int>>& ranges) const {
    const std::vector<int64_t>& numbers = instruction_.numbers;
    require(numbers.size() == ranges.size(), instruction_.name(), " takes ", ranges.size(),
            " settings");
    for (size_t k = 0; k < ranges.size(); ++k) {
      const auto [least, most] = ranges[k];
      require(least <= numbers[k] && numbers[k] <= most, "setting ", k + 1, " of ",
              instruction_.name(), " must be from ", least, " to ", most);
    }
  }

  void require_flags(const std::set<std::string>& known, size_t most) const {
    const std::set<std::string>& flags = instruction_.flags;
    require(flags.size() <= most && std::ranges::includes(known, flags), "bad settings for ",
            instruction_.name(), " of ", type_);
  }

  void require_kind(size_t k, Kind kind) const {
    require(program_[instruction_.operands[k]].kind == kind, "operand ", k + 1, " of ",
            instruction_.name(), " must be made by '", kKindNames[int(kind)], "'");
  }

  void verify_onnx_reshape() const {
    const std::vector<int64_t>& numbers = instruction_.numbers;
    require(numbers.size() == 1 && (numbers[0] == 0 || numbers[0] == 1), "allowzero is 0 or 1");
    require(program_[instruction_.operands.back()].kind == Kind::sizes, "allowzero needs sizes");
  }

  void verify_window() const {
    constexpr int64_t kMaxAxes = 3, kLimit = 1 << 20;
    const int64_t count = std::ssize(instruction_.numbers);
    require(count > 0 && count % 4 == 0 && count <= 4 * kMaxAxes,
            "conv takes a stride, a dilation and two pads for each of 1 to 3 axes");
    for (int64_t k = 0; k < count; ++k) {
      const int64_t number = instruction_.numbers[k], least = k < count / 2 ? 1 : 0;
      require(least <= number && number < kLimit, "bad stride, dilation or pad ", number);
    }
  }

  void verify_opcode() const {
    const OpcodeInfo& info = info_of(instruction_.opcode);
    const DType type = operand(0);
    require_operands(std::vector(info.arity, type));
    require(contains(info.types, type), info.name, " does not take ", type);
    const DType result = info.gives_bool ? DType::boolean : type;
    require(type_ == result, info.name, " gives ", result, ", not ", type_);
  }

  void verify_slice() const {
    const auto [start, count, step] = instruction_.range;
    const auto is_small = [](int64_t number) { return number == int32_t(number); };
    require(start >= 0 && count > 0 && is_small(start) && is_small(count) && is_small(step),
            "a slice needs a start from 0 and a count from 1, within 32 bits");
    require_operands({type_});
  }

  void verify_scatter() const {
    using enum Reduction;
    const ScatterMode& mode = instruction_.scatter;
    require(mode.reduction != none && mode.reduction != mean && is_reducible(type_),
            "cannot scatter ", type_, " with the reduction ", kReductionNames[int(mode.reduction)]);
    require(!mode.divides || is_floating(type_), "cannot divide ", type_, " by a count");
    require(!mode.reset || mode.reset == none || mode.reset == max || mode.reset == min,
            "the reset must be none, max or min");
    require(instruction_.index_axis() == 0 || !(mode.broadcasts_index || mode.has_plan),
            "an index of an inner axis is neither broadcast nor planned");
    std::vector<DType> types{type_, type_, index_type(2)};
    if (mode.reset) types.push_back(type_);
    if (mode.has_plan) types.insert(types.end(), 2, DType::i32);
    require_operands(types);
  }

  void verify_reduce() const {
    constexpr TypeSet kFoldTypes[] = {kNumbers, kFloats, kAnyType, kAnyType};
    require(contains(kFoldTypes[int(instruction_.fold)], type_), "cannot reduce ", type_, " so");
    require_operands({type_});
  }

  void verify_product() const {
    using enum DType;
    const DType matrix = operand(1);
    require(matrix == f32 || matrix == f16 || matrix == bf16, "a matrix is f32, f16 or bf16");
    require(type_ == f32, instruction_.name(), " gives f32");
    std::vector types{operand(0) == f32 ? f32 : matrix, matrix};
    if (instruction_.is_grouped_dot()) types.push_back(index_type(2));
    require_operands(types);
  }

  DType operand(size_t k) const {
    require(k < instruction_.operands.size(), instruction_.name(), " has too few operands");
    require_elements(instruction_.operands[k], program_);
    return program_[instruction_.operands[k]].type.element;
  }

  DType index_type(size_t k) const {
    require(contains(kIntegers, operand(k)), "an index is i32 or i64, not ", operand(k));
    return operand(k);
  }

  void require_operand(size_t k, DType type) const {
    require(operand(k) == type, "operand ", k + 1, " of ", instruction_.name(), " is ", operand(k),
            ", not ", type);
  }

  void require_operands(const std::vector<DType>& types) const {
    for (size_t k = 0; k < types.size(); ++k) require_operand(k, types[k]);
    require(instruction_.operands.size() == types.size(), instruction_.name(),
            " has too many operands");
  }

  const Instruction& instruction_;
  const Program& program_;
  DType type_;
};

void verify_scan(const Program& program) {
  for (int id : program.outputs) {
    require(program[id].leaves_scan(), "an output of a scan must be made by 'last' or 'stack'");
  }
  std::vector<int> updates(program.size());
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind == Kind::last) ++updates[instruction.operands[0]];
    require(!instruction.is_condition() || instruction.type.element == DType::boolean,
            "a 'while' must be bool");
  }
  const auto conditions = std::ranges::count_if(program.instructions, &Instruction::is_condition);
  require(conditions <= !program.has(Kind::stack),
          "a scan has one 'while' at most, and then no stack");
  for (int id = 0; id < program.size(); ++id) {
    require(program[id].kind != Kind::state || updates[id] == 1, "%", id, " needs one 'last'");
  }
}

}  // namespace

void verify(const Instruction& instruction, const Program& program) {
  Verifier(instruction, program).verify();
}

void verify_outputs(const Program& program) {
  require(!program.outputs.empty(), "the program has no 'output' line");
  for (int id : program.outputs) {
    require_defined(id, program);
    require_elements(id, program);
  }
  if (program.has(Kind::scan)) verify_scan(program);
}

}  // namespace ortweld::ir
