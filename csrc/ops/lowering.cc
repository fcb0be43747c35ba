#include "ops/lowering.h"

namespace ortweld {
namespace {

enum CommonInput { kIndex, kOffsets, kOrder, kFirstOwnInput };

// Not through the parser, whose limit on a row's size released models never had.
class Builder {
 public:
  explicit Builder(const SegmentedForm& form) : type_(form.type) {
    constexpr int64_t kMaxWidth = 1 << 26;
    require(form.width <= kMaxWidth, "a row has more than ", kMaxWidth, " elements");
    destination = index(kIndex, form.index_type);
    if (form.has_plan) program.instructions.back().plan = {kOffsets, kOrder};
  }

  Addressing index(int input, DType type) {
    RowInstruction& row = append(Kind::index, type, {}, {});
    row.number = input;
    row.broadcasts = true;
    return {Access::indexed, last()};
  }

  int load(int input, const Shape& shape, Addressing at = {}) {
    RowInstruction& row = append(Kind::load, type_, {}, shape);
    row.number = input;
    row.at = at;
    row.broadcasts = true;
    return last();
  }

  int constant(float number) {
    const uint64_t bits =
        type_ == DType::f64 ? bit_cast<uint64_t>(double(number)) : bit_cast<uint32_t>(number);
    append(Kind::constant, wide_type(type_), {}, {}).bits = bits;
    return last();
  }

  // The first operand has the result's shape. It rounds as the node that it stands for does.
  int apply(Opcode opcode, std::vector<int> operands) {
    const Shape shape = program[operands[0]].shape;
    append(Kind::apply, wide_type(type_), std::move(operands), shape).opcode = opcode;
    if (is_narrow(type_)) append(Kind::cast, type_, {last()}, shape);
    return last();
  }

  int segment(int value, Reduction reduction, int start) {
    RowInstruction& row = append(Kind::segment, type_, {value}, program[value].shape);
    row.at = destination;
    row.scatter = {type_, reduction, start};
    return last();
  }

  RowProgram program;
  Addressing destination;

 private:
  int last() const { return program.size() - 1; }

  RowInstruction& append(Kind kind, DType type, std::vector<int> operands, Shape shape) {
    RowInstruction& row = program.instructions.emplace_back();
    row.kind = kind;
    row.type = type;
    row.operands = std::move(operands);
    row.shape = std::move(shape);
    return row;
  }

  DType type_;
};

}  // namespace

RowProgram AggregateForm::program() const {
  enum { kData = kFirstOwnInput, kResetValue, kSource, kSourceIndex, kOperand };
  Builder build(*this);
  Addressing at;
  if (source_index_type) at = build.index(kSourceIndex, *source_index_type);
  int message = build.load(kSource, {heads, width / heads}, at);
  if (combine) message = build.apply(*combine, {message, build.load(kOperand, {heads, 1})});
  if (activation == Opcode::relu) message = build.apply(Opcode::relu, {message});
  if (activation == Opcode::leaky_relu) {
    message = build.apply(Opcode::leaky_relu, {message, build.constant(bit_cast<float>(slope))});
  }
  Scatter scatter{type, reduction, kData};
  scatter.divides = divides;
  if (reset) {
    scatter.reset = *reset;
    scatter.reset_value = kResetValue;
  }
  build.program.stores.push_back({message, type, build.destination, scatter});
  return std::move(build.program);
}

RowProgram SoftmaxForm::program() const {
  enum { kScores = kFirstOwnInput, kFloor, kEpsilon, kZero };
  Builder build(*this);
  const int scores = build.load(kScores, {width});
  const int shifted =
      build.apply(Opcode::sub, {scores, build.segment(scores, Reduction::max, kFloor)});
  const int weights = build.apply(Opcode::exp, {shifted});
  const int total = build.segment(weights, Reduction::add, kZero);
  const int divisor = build.apply(Opcode::add, {total, build.load(kEpsilon, {}, {Access::shared})});
  const int result = build.apply(Opcode::div, {weights, divisor});
  build.program.stores.push_back({result, type});
  return std::move(build.program);
}

}  // namespace ortweld
