// Chooses the loops of a term's tiles, and their places in a thread's memory.
#pragma once

#include "cpu/interpreter/bytecode.h"
#include "cpu/winograd.h"

namespace ortweld::cpu {

// A right factor that is not in memory is computed this many columns at a time.
inline constexpr int64_t kPanelColumns = 64;

// Up to this many rows, reading the weights takes a good part of the time. Memory delivers long
// runs fastest, so their blocks are shallow and wide.
inline constexpr int64_t kShallowRows = 64;

// The shortest sums that fill a vector of `dots`.
inline constexpr int64_t kLeastDottedDepth = 16;

// Such a product multiplies the transposes of its factors, which are its operands, the other way
// round. A square one never is.
inline bool is_flipped(const MatrixTerm& product) {
  return product.rows != product.operands[0].rows;
}

// One batch of a term that lies in memory.
inline Block whole(const MatrixTerm& term, int64_t batch) {
  const Placement& place = term.place;
  return {place.data + place.offset_of(batch) * size_of(term.type),
          term.type,
          term.rows,
          term.columns,
          place.row_stride,
          place.column_stride};
}

// Whether a term lies in memory, in any layout.
inline bool is_stored(const MatrixTerm& term) {
  return term.kind == MatrixTerm::Kind::memory || term.kind == MatrixTerm::Kind::strips;
}

// A term with its loops, and its places in a thread's memory.
struct TermPlan {
  const MatrixTerm* term;
  std::vector<TermPlan> operands = {};
  int64_t buffer = 0, left = 0, right = 0;  // the result, and a product's packed factors
  int memo = 0;                             // the first of two
  const Placement* varies_with = nullptr;   // if batches that lie in one place there are equal
  const Bytecode* code = nullptr;
  const Microkernel* microkernel = nullptr;  // none for few rows
  int64_t depth_step = 0;                    // of a product's blocks
  int64_t left_row_bytes = 0;                // that a row of such a block takes, packed
  bool is_right_factor = false;
  bool keeps_left = false, keeps_right = false;  // all of it stays packed for the next tile
  std::optional<Winograd> winograd = {};         // which is tried first
  int64_t planes = 0;                            // its memory
};

class TermPlanner {
 public:
  TermPlanner(int64_t batches, Bf16Choice choice) : batches_(batches), choice_(choice) {}

  // No block that is asked of it will be larger.
  TermPlan plan(const MatrixTerm& term, int64_t rows, int64_t columns);
  const Microkernel* microkernel_of(const MatrixTerm& product) const;
  // Whether its microkernel is the one in float32.
  bool widens(const MatrixTerm& product) const;
  bool takes_winograd(const MatrixTerm& product) const;

  int64_t bytes = 0;  // that a thread needs
  int memos = 0;
  int64_t work = 0;  // of a tile, in about a tenth of a nanosecond

 private:
  void plan_product(TermPlan& plan, int64_t rows, int64_t columns);
  void plan_small_product(TermPlan& plan, int64_t rows, int64_t columns);
  void plan_packing(TermPlan& plan, int64_t rows, int64_t columns);
  int64_t reserve(int64_t count, int64_t size);

  int64_t batches_;
  Bf16Choice choice_;
};

}  // namespace ortweld::cpu
