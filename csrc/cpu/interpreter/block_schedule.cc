// Runs a flat program on blocks of matrices: several short rows at a time, or a piece of a long
// one.
#include "cpu/interpreter/block_schedule.h"

#include "cpu/interpreter/interpreter.h"

namespace ortweld::cpu {
namespace {

// The processor does not foresee short rows that lie far apart, so they are fetched this many steps
// of the interpreter ahead.
constexpr int kStepsAhead = 2;

class BlockTask final : TileIo {
 public:
  BlockTask(const Bytecode& code, std::span<const Block> inputs, const Block& output)
      : code_(code),
        inputs_(inputs),
        output_(output),
        output_bytes_(size_of(output.type)),
        rows_per_step_(greater<int64_t>(code.tile / output.columns, 1)) {}

  void run() {
    const int longest = int(lesser<int64_t>(code_.tile, output_.rows * output_.columns));
    Interpreter interpreter(code_, *this, longest, code_.tile * sizeof(double));
    repeated_ = interpreter.extra_memory();
    for (int64_t row = 0; row < output_.rows; row += rows_per_step_) {
      rows_ = {row, lesser(output_.rows, row + rows_per_step_)};
      for (int64_t column = 0; column < output_.columns; column += code_.tile) {
        columns_ = {column, lesser(output_.columns, column + code_.tile)};
        const Block part = visit(output_, output_bytes_);
        target_ = const_cast<char*>(part.data);
        char* const dense_target = part.is_dense() ? target_ : nullptr;
        interpreter.run(int(part.rows * part.columns), &dense_target);
      }
    }
  }

 private:
  TableRows locate(const Value& load, int, char* spare) override {
    const Block& input = inputs_[load.as<Load>()->source];
    if (load.is_uniform) return {input.data, nullptr};
    if (repeated_load_ == &load) return {repeated_, nullptr};
    const Block part = visit(input, load.element_bytes);
    if (part.is_dense()) return {part.data, nullptr};
    // One input that is the same in each row, such as a bias, is repeated only once.
    if (input.row_stride == 0 && part.columns == input.columns && repeated_load_ == nullptr) {
      repeated_load_ = &load;
      spare = repeated_;
    }
    simd().blocks.copy(part, spare, part.columns);
    return {spare, nullptr};
  }

  void take(int, const TableRows& elements, int) override {
    const int64_t columns = columns_.size();
    simd().blocks.copy({elements.table, output_.type, rows_.size(), columns, columns, 1}, target_,
                       output_.row_stride);
  }

  // This step's part of a block whose elements have this size. It fetches a later step's.
  Block visit(Block block, int64_t size) const {
    block.data += (rows_.begin * block.row_stride + columns_.begin * block.column_stride) * size;
    if (block.column_stride == 1 && block.row_stride >= 2 * block.columns) {
      const int64_t first = kStepsAhead * rows_per_step_;
      for (int64_t row = first; row < lesser(first + rows_per_step_, block.rows - rows_.begin);
           ++row) {
        for (int64_t k = 0; k < columns_.size() * size; k += 64)
          __builtin_prefetch(block.data + row * block.row_stride * size + k);
      }
    }
    block.rows = rows_.size();
    block.columns = columns_.size();
    return block;
  }

  const Bytecode& code_;
  std::span<const Block> inputs_;
  Block output_;
  int64_t output_bytes_, rows_per_step_;
  // These three are of this step.
  Range rows_ = {}, columns_ = {};
  char* target_ = nullptr;
  const Value* repeated_load_ = nullptr;
  char* repeated_ = nullptr;
};

}  // namespace

void run_on_blocks(const Bytecode& code, std::span<const Block> inputs, char* out,
                   int64_t out_stride, int64_t rows, int64_t columns) {
  const DType type = code.graph[code.graph.results[0]].type;
  BlockTask(code, inputs, {out, type, rows, columns, out_stride, 1}).run();
}

}  // namespace ortweld::cpu
