// One thread's state while it runs bytecode over tiles of positions.
#pragma once

#include "cpu/interpreter/bytecode.h"

namespace ortweld::cpu {

// How a schedule hands the interpreter its inputs, and takes its outputs.
class TileIo {
 public:
  // Where a load's source has the rows of the tile's n positions, or its one row if the value is
  // uniform. Rows that lie one after another have no numbers. Elements that do not lie in rows may
  // be copied to `spare`.
  virtual TableRows locate(const Value& load, int n, char* spare) = 0;

  // The whole of a lookup's source.
  virtual RowSource table(int /*source*/) const { return {}; }

  // Takes the n rows of an output that has no target.
  virtual void take(int output, const TableRows& rows, int n) = 0;

  // Only rows have images.
  virtual void sample(const Sample&, int /*points*/, const float* /*x*/, const float* /*y*/,
                      int /*n*/, float* /*out*/) {}

 protected:
  ~TileIo() = default;
};

// A thread runs one interpreter at a time, since they share its workspace.
class Interpreter {
 public:
  // No tile will be longer than `longest`. The schedule may use `extra_bytes` of the workspace.
  Interpreter(const Bytecode& code, TileIo& io, int longest, size_t extra_bytes = 0);

  // Computes n positions. Output k is written to targets[k], if that is not null.
  void run(int n, char* const* targets);

  char* extra_memory() const { return workspace_ + code_.workspace_bytes; }

 private:
  void run_steps(const std::vector<int>& steps, int n);
  void fill_tile(int id, int n);
  // The tile's rows of a value, which may have stayed in its table.
  TableRows table_rows(int id, int n);
  const char* operand(const Value& value, size_t k) const { return rows_[value.operands[k]]; }
  Operands operands_of(const Value& value) const {
    return {rows_, masks_, value.operands.data(), workspace_,
            size_t(reinterpret_cast<char*>(places_) - workspace_)};
  }

  // Each gives the place of the value's n rows. That is `out`, unless they lie elsewhere already.
  const char* execute(const Constant&, const Value&, int n, char* out);
  const char* execute(const Load&, const Value&, int n, char* out);
  const char* execute(const Lookup&, const Value&, int n, char* out);
  const char* execute(const Output&, const Value&, int n, char* out);
  const char* execute(const Apply&, const Value&, int n, char* out);
  const char* execute(const Convert&, const Value&, int n, char* out);
  const char* execute(const Select&, const Value&, int n, char* out);
  const char* execute(const Move&, const Value&, int n, char* out);
  const char* execute(const Deinterleave&, const Value&, int n, char* out);
  const char* execute(const Reduce&, const Value&, int n, char* out);
  const char* execute(const Dot&, const Value&, int n, char* out);
  const char* execute(const PackMatrix&, const Value&, int n, char* out);
  const char* execute(const MatMul&, const Value&, int n, char* out);
  const char* execute(const Formula&, const Value&, int n, char* out);
  const char* execute(const Sample&, const Value&, int n, char* out);

  void run_side(const Value& select, Which side, int n, char* out);
  void select_by_runs(const Value& select, int n, char* out);
  void select_compacted(const Value& select, int n, char* out);

  const Simd& simd_ = simd();
  const Bytecode& code_;
  const Graph& graph_;
  TileIo& io_;
  char* workspace_;
  char* const* targets_ = nullptr;
  // By value: where it is to be computed, where its rows are, and how a formula reads them.
  char** places_;
  const char** rows_;
  int64_t* masks_;
};

}  // namespace ortweld::cpu
