// Rows carried a program for one of E positions, whose values were rows. Here each value becomes a
// tensor with an axis in front of its row: E long, or 1 if it is the same at all positions. Rows
// never declared the shapes of its inputs, so each use of one is a reshape.
#include <algorithm>
#include <map>

#include "core/row_program.h"
#include "ir/text.h"
#include "upgrade/upgrade.h"

namespace ortweld::upgrade {
namespace {

constexpr int kShapeInputs = 4;
constexpr int kLargestInput = 31;

int parse_within(std::string_view word, int64_t low, int64_t high, std::string_view what) {
  const int number = parse_number<int>(word);
  require(low <= number && number <= high, what, " ", number, " is not in [", low, ", ", high, "]");
  return number;
}

ir::Sizes prepend(ir::Size first, std::span<const ir::Size> rest) {
  ir::Sizes sizes{first};
  sizes.insert(sizes.end(), rest.begin(), rest.end());
  return sizes;
}

class RowsUpgrade {
 public:
  explicit RowsUpgrade(std::vector<DType> types) : types_(std::move(types)) {}

  // E must be known before the first line that needs it, so a first pass makes only the loads.
  NodeProgram upgrade(std::string_view text) {
    parse_lines(text, kFirstVersion, [&](Words& words) { parse_source(words); });
    settle_positions();
    parse_lines(text, kFirstVersion, [&](Words& words) { parse_line(words); });
    require(has_stores_, "the program has no 'store' line");
    return {builder_.finish(outputs_), positions_};
  }

 private:
  struct Value {
    int id;
    enum { row, index, matrix } role = row;
    std::vector<int> plan = {};
  };

  void parse_source(Words& words) {
    const bool is_store = words.accept("store");
    require(is_store || !has_stores_, "the stores must be the last lines");
    has_stores_ = is_store;
    if (!is_store) {
      require(sources_.size() < kMaxInstructions, "more than ", kMaxInstructions, " instructions");
      words.definition(int(sources_.size()));
      const std::string_view name = words.next();
      const ir::Type type = parse_row_type(words.next(), name == "matrix");
      std::optional<Value>& source = sources_.emplace_back();
      if (name == "index") source = parse_index(words, type);
      if (name == "matrix")
        source = {builder_.reshape(input(words, type.element), type.sizes), Value::matrix};
      if (name == "load") source = parse_load(words, type);
      if (source) return;
    }
    words.skip_rest();
  }

  Value parse_index(Words& words, const ir::Type& type) {
    require(contains(kIntegers, type.element) && type.rank() == 0, "an index is i32 or i64");
    int entries = input(words, type.element);
    if (words.accept("part")) {
      const std::string_view part = words.next();
      require(words.accept("of"), "expected 'part P of N'");
      const int parts = parse_within(words.next(), 1, INT32_MAX, "the number of parts");
      entries = builder_.reshape(builder_.claim(entries, {parts}), {parts, ir::Size::unknown()});
      entries = builder_.slice(entries, 0, {parse_within(part, 0, parts - 1, "part"), 1});
    }
    Value index{builder_.reshape(entries, {length(words)}), Value::index};
    if (words.accept("plan")) index.plan = {input(words, DType::i32), input(words, DType::i32)};
    return index;
  }

  std::optional<Value> parse_load(Words& words, const ir::Type& type) {
    const int tensor = input(words, type.element);
    if (words.peek() == "at") return std::nullopt;
    if (words.accept("shared")) return Value{builder_.reshape(tensor, prepend(1, type.sizes))};
    if (!words.accept("every")) {
      return Value{builder_.reshape(tensor, prepend(length(words), type.sizes))};
    }
    const int repeats = parse_within(words.next(), 1, INT32_MAX, "the repeat");
    const ir::Size rows = new_size();
    const int column = builder_.reshape(tensor, prepend(rows, prepend(1, type.sizes)));
    const int repeated = builder_.broadcast(column, prepend(rows, prepend(repeats, type.sizes)));
    has_exact_length_ = true;
    return Value{builder_.reshape(repeated, prepend(count_, type.sizes))};
  }

  ir::Size length(Words& words) {
    if (words.accept("broadcast")) return loose_lengths_.emplace_back(new_size());
    has_exact_length_ = true;
    return count_;
  }

  // E is what all the lengths broadcast to.
  void settle_positions() {
    require(has_exact_length_ || !loose_lengths_.empty(),
            "nothing in the program gives the number of positions");
    const int nothing = builder_.integer(DType::boolean, 0);
    int all = builder_.broadcast(nothing, {has_exact_length_ ? count_ : 1});
    for (const ir::Size& length : loose_lengths_) {
      all = builder_.broadcast_with(all, builder_.broadcast(nothing, {length}));
    }
    builder_.reshape(all, {count_});
  }

  void parse_line(Words& words) {
    if (words.accept("store")) return outputs_.push_back(parse_store(words));
    if (const std::optional<Value>& source = sources_[values_.size()]) {
      values_.push_back(*source);
      return words.skip_rest();
    }
    words.definition(int(values_.size()));
    const std::string_view name = words.next();
    const ir::Type type = parse_row_type(words.next(), false);
    const int id = parse_instruction(name, type, words);
    const ir::Type found{builder_.type(id).element, row_of(id), false};
    if (found != type) {
      fail("the result is ", found.element, ir::show_shape(found, {}), ", not ", type.element,
           ir::show_shape(type, {}));
    }
    values_.push_back({id});
  }

  int parse_instruction(std::string_view name, const ir::Type& type, Words& words) {
    if (name == "load") {
      const int table = as_table(input(words, type.element), type.sizes);
      return builder_.gather(table, parse_at(words).id);
    }
    if (name == "concat") {
      const int axis = parse_axis(words, type.rank());
      std::vector<int> pieces;
      while (!words.empty()) pieces.push_back(at_each_position(parse_row(words)));
      return builder_.concat(pieces, axis);
    }
    if (name == "view") return with_row(parse_row(words), type.sizes);
    if (name == "expand") {
      const int value = with_rank(parse_row(words), type.rank());
      const int shape =
          builder_.broadcast(builder_.integer(DType::boolean, 0), prepend(1, type.sizes));
      return builder_.broadcast_with(value, shape);
    }
    if (name == "matmul") {
      const int rows = parse_row(words);
      const Value& matrix = parse_value(words);
      require(matrix.role == Value::matrix, "the second operand is not a matrix");
      require(!row_of(rows).empty(), "cannot multiply a row of rank 0");
      return builder_.dot(rows, matrix.id);
    }
    if (name == "segment") {
      const int updates = parse_row(words);
      const Value& index = parse_at(words);
      return builder_.gather(parse_scatter(words, updates, index).result, index.id);
    }
    if (name == "transpose" || name == "slice" || name == "fold") {
      return parse_along_axes(name, type, parse_row(words), words);
    }
    return parse_arithmetic(name, type, words);
  }

  int parse_along_axes(std::string_view name, const ir::Type& type, int value, Words& words) {
    const int rank = int(row_of(value).size());
    if (name == "transpose") {
      std::vector<int> axes{0};
      while (std::ssize(axes) <= rank) axes.push_back(parse_axis(words, rank));
      return builder_.transpose(value, axes);
    }
    if (name == "slice") {
      const int axis = parse_axis(words, std::min(rank, type.rank()));
      const int start = parse_number<int>(words.next());
      const int step = words.empty() ? 1 : parse_number<int>(words.next());
      return builder_.slice(value, axis, {start, type.sizes[axis - 1].factor, step});
    }
    const Fold fold = Fold(parse_choice(words.next(), kFoldNames, "reduction"));
    const int axis = parse_axis(words, rank);
    const int folded = builder_.reduce(value, fold, axis);
    if (type.rank() == rank) return folded;
    ir::Sizes row = row_of(folded);
    row.erase(row.begin() + axis - 1);
    return with_row(folded, row);
  }

  int parse_arithmetic(std::string_view name, const ir::Type& type, Words& words) {
    ir::Instruction instruction =
        ir::parse_instruction(name, {type.element}, words, int(values_.size()));
    if (instruction.kind == ir::Kind::constant)
      return builder_.reshape(builder_.add(instruction), {1});
    if (!instruction.is_elementwise()) fail("unknown instruction ", excerpt(name));
    for (int& operand : instruction.operands)
      operand = with_rank(row_in(values_[operand]), type.rank());
    return builder_.add(instruction);
  }

  int parse_store(Words& words) {
    const int value = parse_row(words);
    if (words.peek() == "at") {
      const auto [result, start] = parse_scatter(words, value, parse_at(words));
      return builder_.reshape_like(result, start);
    }
    const int rows = at_each_position(value);
    if (!words.accept("like")) return rows;
    const int like = input(words, std::nullopt);
    ir::Sizes sizes(parse_within(words.next(), 0, ir::kMaxRank, "the rank"));
    std::ranges::generate(sizes, [&] { return new_size(); });
    builder_.claim(like, sizes);
    std::ranges::copy(row_of(value), std::back_inserter(sizes));
    return builder_.reshape(rows, sizes);
  }

  struct Scattered {
    int result;  // with the updates' rows
    int start;   // with the shape that the node's output has
  };

  Scattered parse_scatter(Words& words, int updates, const Value& index) {
    const DType type = builder_.type(updates).element;
    ir::ScatterMode mode{.broadcasts_index = true, .has_plan = !index.plan.empty()};
    mode.reduction = Reduction(parse_choice(words.next(), kReductionNames, "reduction"));
    mode.divides = mode.reduction == Reduction::mean;
    if (mode.divides) mode.reduction = Reduction::add;
    require(words.accept("from"), "expected 'from'");
    int start = input(words, type);
    if (words.accept("shape")) {
      const size_t position = parse_within(words.next(), 0, kShapeInputs - 1, "shape");
      if (types_[position] != DType::absent)
        start = builder_.broadcast_with(start, sizes(position));
    }
    std::vector<int> operands{as_table(start, row_of(updates)), at_each_position(updates),
                              index.id};
    if (words.accept("reset")) {
      mode.reset = Reduction(parse_choice(words.next(), kReductionNames, "reset"));
      operands.push_back(input(words, type));
    }
    operands.insert(operands.end(), index.plan.begin(), index.plan.end());
    return {builder_.scatter(operands, mode), start};
  }

  ir::Type parse_row_type(std::string_view word, bool is_matrix) {
    const int64_t most = is_matrix ? kMaxMatrixSize : kMaxRowSize;
    ir::Type type = ir::parse_value_type(word, builder_);
    const ir::Size count = ir::product(type.sizes);
    require(count.is_number() && count != 0, "a row's sizes must be positive numbers");
    require(count.factor <= most, "a row has more than ", most, " elements");
    require(type.rank() <= kMaxRowRank, "more than ", kMaxRowRank, " dimensions");
    type.is_open = false;
    return type;
  }

  // An axis of a row, as one of the tensor.
  static int parse_axis(Words& words, int rank) {
    return 1 + parse_within(words.next(), 0, rank - 1, "axis");
  }

  const Value& parse_value(Words& words) const { return values_[words.value(int(values_.size()))]; }
  int parse_row(Words& words) const { return row_in(parse_value(words)); }

  const Value& parse_at(Words& words) const {
    require(words.accept("at"), "expected 'at'");
    const Value& index = parse_value(words);
    require(index.role == Value::index, "what follows 'at' is not an index");
    return index;
  }

  static int row_in(const Value& value) {
    require(value.role != Value::index, "an index can only follow 'at'");
    require(value.role != Value::matrix, "only matmul can multiply by a matrix");
    return value.id;
  }

  // An input whose shape alone is read may have any type.
  int input(Words& words, std::optional<DType> type) {
    const size_t number = parse_within(words.next(), 0, kLargestInput, "input");
    const size_t position = kShapeInputs + number;
    require(position < types_.size(), "the program reads input ", number, ", but the node has ",
            types_.size() - kShapeInputs, " after its shapes");
    if (!type) type = imitated_by(types_[position]);
    const auto [known, is_new] = inputs_.try_emplace({position, *type});
    if (is_new) {
      known->second = builder_.input({*type});
      positions_.push_back(position);
    }
    return known->second;
  }

  int sizes(size_t position) {
    const auto [known, is_new] = inputs_.try_emplace({position, DType::i64});
    if (is_new) {
      known->second = builder_.sizes({}, true);
      positions_.push_back(position);
    }
    return known->second;
  }

  int as_table(int value, const ir::Sizes& row) {
    const auto [known, is_new] = table_rows_.try_emplace(value);
    if (is_new) known->second = new_size();
    return builder_.reshape(builder_.claim(value, {known->second}), prepend(known->second, row));
  }

  int at_each_position(int value) {
    return builder_.broadcast(value, prepend(count_, row_of(value)));
  }

  int with_row(int value, const ir::Sizes& row) {
    return builder_.reshape(value, prepend(builder_.type(value).sizes[0], row));
  }

  // Rows broadcast from their last axis, which must not bring the positions into play.
  int with_rank(int value, int rank) {
    ir::Sizes row = row_of(value);
    require(std::ssize(row) <= rank, "an operand has more dimensions than the result");
    if (std::ssize(row) == rank) return value;
    row.insert(row.begin(), rank - row.size(), 1);
    return with_row(value, row);
  }

  ir::Sizes row_of(int value) const {
    const ir::Sizes& sizes = builder_.type(value).sizes;
    return {sizes.begin() + 1, sizes.end()};
  }

  ir::Size new_size() { return builder_.size(concat("S", builder_.program().size_names.size())); }

  std::vector<DType> types_;
  ir::Builder builder_;
  const ir::Size count_ = builder_.size("E");
  std::vector<size_t> positions_;
  std::map<std::pair<size_t, DType>, int> inputs_;
  std::map<int, ir::Size> table_rows_;
  std::vector<std::optional<Value>> sources_;  // by line, from the first pass
  std::vector<Value> values_;
  std::vector<int> outputs_;
  ir::Sizes loose_lengths_;
  bool has_exact_length_ = false, has_stores_ = false;
};

}  // namespace

NodeProgram row_program(std::string_view text, std::vector<DType> input_types) {
  try {
    return RowsUpgrade(std::move(input_types)).upgrade(text);
  } catch (const Error& error) {
    fail("bad program: ", error.what());
  }
}

NodeProgram rows(const Node& node) {
  return row_program(node.required_text("program"), node.input_types());
}

}  // namespace ortweld::upgrade
