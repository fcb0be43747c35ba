#include <algorithm>
#include <map>

#include "core/instruction_parser.h"
#include "core/row_program.h"

namespace ortweld {
namespace {

int parse_within(std::string_view word, int64_t low, int64_t high, std::string_view what) {
  const int number = parse_number<int>(word);
  require(low <= number && number <= high, what, " ", number, " is not in [", low, ", ", high, "]");
  return number;
}

int parse_input(Words& words) { return parse_within(words.next(), 0, kMaxInputs - 1, "input"); }

int parse_axis(Words& words, const Shape& shape) {
  return parse_within(words.next(), 0, shape.rank() - 1, "axis");
}

// `f32[4,16]`, or `f32` for rank 0.
void parse_row_type(std::string_view word, int most, RowInstruction& row) {
  const size_t bracket = word.find('[');
  row.type = parse_type(word.substr(0, bracket));
  if (bracket == word.npos) return;
  require(word.back() == ']', "expected a type such as f32[4,16], not ", excerpt(word));
  for (std::string_view rest = word.substr(bracket + 1); !rest.empty() && rest != "]";) {
    const size_t end = rest.find_first_of(",]");
    row.shape.push_back(parse_within(rest.substr(0, end), 1, kMaxRowSize, "the size"));
    require(row.shape.rank() <= kMaxRowRank, "more than ", kMaxRowRank, " dimensions");
    require(row.shape.count() <= most, "a row has more than ", most, " elements");
    rest.remove_prefix(end + 1);
  }
}

void require_shape(const RowInstruction& row, const Shape& expected) {
  require(row.shape == expected, "the result has the shape ", expected, ", not ", row.shape);
}

class RowParser {
 public:
  void parse_line(Words& words) {
    if (words.accept("store")) return parse_store(words);
    require(program_.stores.empty(), "the stores must be the last lines");
    require(program_.size() < kMaxInstructions, "more than ", kMaxInstructions, " instructions");
    words.definition(program_.size());
    const std::string_view name = words.next();
    RowInstruction row;
    parse_row_type(words.next(), name == "matrix" ? kMaxMatrixSize : kMaxRowSize, row);
    parse_instruction(name, words, row);
    for (int id : row.operands) {
      if (row.kind != Kind::matmul) require_value(id);
    }
    types_.push_back(row.type);
    program_.instructions.push_back(std::move(row));
  }

  RowProgram finish() {
    require(!program_.stores.empty(), "the program has no 'store' line");
    require(has_length_, "nothing in the program gives the number of positions");
    return std::move(program_);
  }

 private:
  void parse_instruction(std::string_view name, Words& words, RowInstruction& row) {
    using Parse = void (RowParser::*)(Words&, RowInstruction&);
    static const std::map<std::string_view, Parse> kParsers = {
        {"index", &RowParser::parse_index},         {"load", &RowParser::parse_load},
        {"view", &RowParser::parse_view},           {"expand", &RowParser::parse_expand},
        {"transpose", &RowParser::parse_transpose}, {"slice", &RowParser::parse_slice},
        {"fold", &RowParser::parse_fold},           {"concat", &RowParser::parse_concat},
        {"matrix", &RowParser::parse_matrix},       {"matmul", &RowParser::parse_matmul},
        {"segment", &RowParser::parse_segment}};
    if (const auto found = kParsers.find(name); found != kParsers.end()) {
      return (this->*found->second)(words, row);
    }
    InstructionParser(words, types_, row).arithmetic(name);
    Shape shape;
    for (int id : row.operands) {
      const std::optional<Shape> both = broadcast(shape, program_[id].shape);
      require(both.has_value(), "cannot broadcast ", shape, " with ", program_[id].shape);
      shape = *both;
    }
    require_shape(row, shape);
  }

  void require_value(int id) const {
    require(program_[id].kind != Kind::index, "%", id, " is an index, which can only follow 'at'");
    require(!program_[id].is_matrix(), "%", id, " is a matrix, which only matmul can multiply by");
  }

  // An operand of the instruction's own type.
  const Shape& parse_operand(Words& words, RowInstruction& row) {
    InstructionParser(words, types_, row).operand(row.type);
    return program_[row.operands.back()].shape;
  }

  Addressing parse_indexed(Words& words) const {
    const int id = words.value(program_.size());
    require(program_[id].kind == Kind::index, "%", id, " is not an index");
    return {Access::indexed, id};
  }

  void parse_source(Words& words, RowInstruction& row, Kind kind) {
    require(++loads_ <= kMaxLoads, "more than ", kMaxLoads, " indices and loads");
    row.kind = kind;
    row.number = parse_input(words);
  }

  void parse_index(Words& words, RowInstruction& row) {
    require(contains(kIntegers, row.type) && row.shape.empty(), "an index is i32 or i64");
    parse_source(words, row, Kind::index);
    if (words.accept("part")) {
      const std::string_view part = words.next();
      require(words.accept("of"), "expected 'part P of N'");
      row.parts = parse_within(words.next(), 1, INT32_MAX, "the number of parts");
      row.part = parse_within(part, 0, row.parts - 1, "part");
    }
    row.broadcasts = words.accept("broadcast");
    if (words.accept("plan")) row.plan = {parse_input(words), parse_input(words)};
    has_length_ = true;
  }

  void parse_load(Words& words, RowInstruction& row) {
    parse_source(words, row, Kind::load);
    if (words.accept("at")) {
      row.at = parse_indexed(words);
    } else if (words.accept("shared")) {
      row.at.access = Access::shared;
    } else if (words.accept("every")) {
      row.at.every = parse_within(words.next(), 1, INT32_MAX, "the repeat");
    } else {
      row.broadcasts = words.accept("broadcast");
    }
    has_length_ |= row.at.access == Access::position;
  }

  void parse_matrix(Words& words, RowInstruction& row) {
    using enum DType;
    require(row.shape.rank() == 2 && (row.type == f32 || row.type == f16 || row.type == bf16),
            "a matrix has two dimensions, and is f32, f16 or bf16");
    parse_source(words, row, Kind::load);
    row.at.access = Access::matrix;
  }

  void parse_matmul(Words& words, RowInstruction& row) {
    row.kind = Kind::matmul;
    row.operands = {words.value(program_.size()), words.value(program_.size())};
    const RowInstruction &left = program_[row.operands[0]], &right = program_[row.operands[1]];
    require_value(row.operands[0]);
    require(right.is_matrix(), "%", row.operands[1], " is not a matrix");
    require(row.type == DType::f32 && (left.type == DType::f32 || left.type == right.type),
            "matmul takes f32 or its matrix's type, and gives f32");
    require(left.shape.rank() > 0 && left.shape.back() == right.shape[0], "cannot multiply ",
            left.shape, " by ", right.shape);
    Shape shape = left.shape;
    shape.back() = right.shape[1];
    require_shape(row, shape);
  }

  void parse_view(Words& words, RowInstruction& row) {
    const Shape& from = parse_operand(words, row);
    require(from.count() == row.shape.count(), "cannot view ", from, " as ", row.shape);
    row.kind = Kind::view;
    row.strides = broadcast_strides(row.shape, row.shape.rank());
  }

  void parse_expand(Words& words, RowInstruction& row) {
    const Shape& from = parse_operand(words, row);
    require(broadcast(from, row.shape) == row.shape, "cannot expand ", from, " to ", row.shape);
    row.kind = Kind::view;
    row.strides = broadcast_strides(from, row.shape.rank());
  }

  void parse_transpose(Words& words, RowInstruction& row) {
    const Shape& from = parse_operand(words, row);
    const Strides strides = broadcast_strides(from, from.rank());
    std::vector<int> axes;
    Shape shape;
    while (shape.rank() < from.rank()) {
      const int axis = parse_axis(words, from);
      require(std::ranges::count(axes, axis) == 0, "axis ", axis, " is named twice");
      axes.push_back(axis);
      shape.push_back(from[axis]);
      row.strides.push_back(strides[axis]);
    }
    require_shape(row, shape);
    row.kind = Kind::view;
  }

  void parse_slice(Words& words, RowInstruction& row) {
    const Shape& from = parse_operand(words, row);
    require(from.rank() == row.shape.rank(), "cannot slice ", from, " to ", row.shape);
    const int axis = parse_axis(words, from);
    const int start = parse_within(words.next(), 0, from[axis] - 1, "the start");
    const int64_t step = words.empty() ? 1 : parse_number<int>(words.next());
    const int64_t last = start + (row.shape[axis] - 1) * step;
    require(0 <= last && last < from[axis], "the slice runs out of ", from);
    Shape shape = from;
    shape[axis] = row.shape[axis];
    require_shape(row, shape);
    row.kind = Kind::view;
    row.strides = broadcast_strides(from, from.rank());
    row.offset = start * row.strides[axis];
    row.strides[axis] *= step;
  }

  void parse_fold(Words& words, RowInstruction& row) {
    Shape shape = parse_operand(words, row);
    InstructionParser(words, types_, row).fold();
    row.kind = Kind::fold;
    row.axis = parse_axis(words, shape);
    shape[row.axis] = 1;
    if (row.shape.rank() < shape.rank()) shape.erase(shape.begin() + row.axis);
    require_shape(row, shape);
  }

  void parse_concat(Words& words, RowInstruction& row) {
    row.kind = Kind::concat;
    row.axis = parse_axis(words, row.shape);
    Shape shape = row.shape;
    int64_t length = 0;
    while (!words.empty()) {
      const Shape& piece = parse_operand(words, row);
      if (piece.rank() == shape.rank()) shape[row.axis] = piece[row.axis];
      require(piece == shape, "cannot join ", piece, " into ", row.shape);
      length += piece[row.axis];
    }
    shape[row.axis] = length;
    require_shape(row, shape);
  }

  void parse_segment(Words& words, RowInstruction& row) {
    require(++segments_ <= kMaxSegments, "more than ", kMaxSegments, " segment instructions");
    require_shape(row, parse_operand(words, row));
    require(words.accept("at"), "expected 'at'");
    row.kind = Kind::segment;
    row.at = parse_indexed(words);
    row.scatter = parse_scatter(words, row.type);
  }

  static Scatter parse_scatter(Words& words, DType type) {
    using enum Reduction;
    Scatter scatter{type, Reduction(parse_choice(words.next(), kReductionNames, "reduction"))};
    require(scatter.reduction != none && is_reducible(type) &&
                (scatter.reduction != mean || is_floating(type)),
            "cannot scatter ", type, " with the reduction ",
            kReductionNames[int(scatter.reduction)]);
    scatter.divides = scatter.reduction == mean;
    if (scatter.divides) scatter.reduction = add;
    require(words.accept("from"), "expected 'from'");
    scatter.start = parse_input(words);
    if (words.accept("shape")) {
      scatter.shape = parse_within(words.next(), 0, kMaxShapeInputs - 1, "shape");
    }
    if (words.accept("reset")) {
      scatter.reset = Reduction(parse_choice(words.next(), kReductionNames, "reset"));
      require(scatter.reset == none || scatter.reset == max || scatter.reset == min,
              "the reset must be none, max or min");
      scatter.reset_value = parse_input(words);
    }
    return scatter;
  }

  void parse_store(Words& words) {
    require(program_.stores.size() < kMaxOutputs, "more than ", kMaxOutputs, " stores");
    Store store{.value = words.value(program_.size())};
    require_value(store.value);
    store.type = types_[store.value];
    if (words.accept("at")) {
      store.at = parse_indexed(words);
      store.scatter = parse_scatter(words, store.type);
    } else if (words.accept("like")) {
      store.like = parse_input(words);
      store.like_rank = parse_within(words.next(), 0, kMaxScalarRank, "the rank");
    }
    program_.stores.push_back(store);
  }

  RowProgram program_;
  std::vector<DType> types_;
  int loads_ = 0, segments_ = 0;
  bool has_length_ = false;
};

}  // namespace

RowProgram RowProgram::parse(std::string_view text) {
  RowParser parser;
  try {
    parse_lines(text, [&](Words& words) { parser.parse_line(words); });
    return parser.finish();
  } catch (const Error& error) {
    fail("bad program: ", error.what());
  }
}

}  // namespace ortweld
