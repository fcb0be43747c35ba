// The inner loops, which csrc/cpu/simd provides once per instruction set.
#pragma once

#include "core/device.h"
#include "cpu/blocks.h"

namespace ortweld::cpu {

// Elements per step of a program. The buffers in use at one time then fit in L1.
inline constexpr int kBlock = 512;

// out[i] = f(a[i], b[i], c[i]) for i < n. `out` overlaps no operand; unused operands are ignored.
using BlockLoop = void (*)(void* out, const void* a, const void* b, const void* c, int n);

// Folds n values into an 8-byte total.
using ReduceLoop = void (*)(void* total, const void* values, int n);

// Moves the 4-byte values whose flag is `wanted`, among n, to or from a run without gaps.
using MaskedMove = void (*)(char* to, const char* from, const char* flags, bool wanted, int n);

// Loops move narrow values as bits, which the vectorizer handles better than structs.
template <class T>
using Stored = std::conditional_t<kNarrow<T>, BitsOf<T>, T>;

struct ElementwiseLoops {
  BlockLoop (*apply)(Opcode, DType operands);
  BlockLoop (*cast)(DType from_wide, DType to, bool saturate);
  BlockLoop (*widen)(DType);
  BlockLoop (*narrow)(DType);
  BlockLoop (*select)(DType wide);
  ReduceLoop (*fold)(Fold, DType);
  MaskedMove compress, expand;  // null where no instruction does it
};

// Makes each vector of a tile of 4-byte elements from windows onto its operands. A window is two
// vectors long, so it may reach past an operand's last element.
struct Shuffle {
  static constexpr int kWindowBytes = 128;
  static constexpr int kMostVectors = 8;  // that a formula's register has

  // In all but the last form, each vector has one window, and there is one operand.
  enum class Form {
    copy,     // of the window's first half
    splat,    // of its first element
    permute,  // by its picks
    merge,
  };

  struct Window {
    int from, to;  // elements of the operand's tile, and of the result's
    int operand;
    int advance = 0;        // of `from`, in each period
    int8_t picks[16] = {};  // for each lane: an element of the window, or -1 to leave it as it is
  };

  Form form = Form::merge;
  std::vector<Window> windows;  // in the order of `to`
  int period = 0;  // a merge's windows make this many elements, and are then used again
};

// Longer functions would crowd a formula's values out of the registers, and have their own loops.
// clang-format off
#define ORTWELD_FORMULA_OPCODES(X) \
  X(add) X(sub) X(mul) X(div) X(max) X(min) X(neg) X(abs) X(reciprocal) X(sqrt) X(relu) X(leaky_relu) \
  X(exp) X(sigmoid)
// clang-format on

// Code for a machine with three registers, each of several vectors. A step changes one register,
// given one operand. What does not fit the registers lies in slots, of which the inputs are the
// first.
struct Formula {
  static constexpr size_t kMaxSlots = 40;
  // A slot's value takes at most a comparison and a choice, each after a store and a load.
  static constexpr size_t kMaxSteps = 6 * (kMaxSlots + 1) + 1;
  static constexpr int kRegisters = 3;
  static constexpr int kMostElements = 16 * Shuffle::kMostVectors;  // of a register
  // An operand is a register's number or one of these. A scalar is a slot of equal elements.
  static constexpr int kSlot = kRegisters, kScalar = kSlot + 1, kOperands = kScalar + 1;

  enum class Action : uint8_t {
    load_strided,  // its operand is a shuffle's form
    load,
    store,
    finish,         // the last store
    widen,          // a load of bf16
    finish_narrow,  // a last store of values that are bf16 already
    round,          // to bf16
    sub_from,
    div_into,
    // As max and min, with a constant that is not NaN.
    at_least,
    at_most,
    // These compare the register with the operand, for the next `keep` or `replace`.
    lt,
    le,
    gt,
    ge,
    unordered,
    keep,     // where that held, and elsewhere take the operand
    replace,  // the other way round
#define X(name) name,
    ORTWELD_FORMULA_OPCODES(X)
#undef X
        count
  };
  static constexpr int kCodes = int(Action::count) * kRegisters * kOperands;

  static constexpr uint16_t code_of(Action action, int target, int operand) {
    return uint16_t((int(action) * kRegisters + target) * kOperands + operand);
  }

  static constexpr uint16_t code_of(Shuffle::Form form, int target) {
    return code_of(Action::load_strided, target, int(form));
  }

  struct Input {
    bool is_scalar;
    bool is_narrow;                  // bf16, where all else is float32
    std::optional<Shuffle> shuffle;  // through which it is read
  };

  struct Step {
    uint16_t code;
    uint8_t slot;
  };

  std::vector<Step> steps;  // the last stores the result, in the slot after the inputs
  std::vector<Input> inputs;
  int slots = 0;
  bool has_narrow_result = false;
  bool has_functions = false;  // exp or sigmoid, which need AVX-512's registers
};

// A step's operands, among all values.
struct Operands {
  // Element k of a value is at k & mask, so rows that repeat need not fill the tile.
  static constexpr int64_t kWholeTile = -1;

  const char* const* values;
  const int64_t* masks;
  const int* ids;
  const char* workspace;  // what lies elsewhere is a tensor, and may come from memory
  size_t workspace_bytes;

  ORTWELD_INLINE const char* operator[](size_t k) const { return values[ids[k]]; }
};

// Both make n elements. A shuffle writes whole vectors.
struct FormulaLoops {
  int lanes;  // 0 if the instruction set has neither loop
  void (*run)(const Formula&, const Operands&, char* out, int n);
  void (*shuffle)(const Shuffle&, const Operands&, char* out, int n);
};

using ReduceAxisLoop = void (*)(void* out, const void* in, int outer, int length, int inner);

// The most rows by which prefetching runs ahead.
inline constexpr int kLookAhead = 16;

// Row k is row `rows[k]` of the table.
struct TableRows {
  const char* table;
  const int64_t* rows;     // it has kLookAhead more than are read
  int64_t stride;          // in bytes
  bool is_cached = false;  // so that prefetching would only fetch what lies past its end

  ORTWELD_INLINE const char* operator[](int k) const { return table + rows[k] * stride; }

  // How many rows to prefetch ahead, when this many bytes are read of each. They should fit in L1.
  ORTWELD_INLINE int distance(int64_t bytes) const {
    constexpr int64_t kBytesAhead = 8192;
    if (is_cached) return 0;
    return bytes * kLookAhead <= kBytesAhead ? kLookAhead : int(ceil_div(kBytesAhead, bytes));
  }
};

inline constexpr int kSumLanes = 8;

// For n rows that lie one after another.
struct TileLoops {
  // Copies the first `bytes` of each row. The stride counts bytes too.
  void (*gather)(char* out, int64_t out_stride, TableRows from, int n, int bytes);
  ReduceAxisLoop (*fold)(Fold, DType);
  // The bits of a mul and a fold, for rows of `outer` runs of kSumLanes elements or more.
  void (*dot)(float* out, TableRows a, TableRows b, int n, int outer, int length);
};

// Calls body with a pointer of the index's own type.
template <class Body>
ORTWELD_INLINE auto visit_index(IndexArray index, Body&& body) {
  return index.is_int64 ? body(static_cast<const int64_t*>(index.data))
                        : body(static_cast<const int32_t*>(index.data));
}

// Positions whose rows are looked up together, so that the loads overlap.
struct Batch {
  static constexpr int kCapacity = 512;
  using Numbers = int64_t[kCapacity + kLookAhead];

  int size = 0;
  int64_t first_slot = 0;
  bool is_in_order = true;  // the slots are the positions, as with no plan or a sorted index
  // These two are only for a plan. They go on for kLookAhead past the batch.
  Numbers positions, owners;
};

// Some rows and columns of a scatter's result, in its wide type. `data` is the first of each.
struct Totals {
  void* data;
  int64_t stride;  // in elements
  Range rows, columns;
  bool is_owned = false;  // by one task, whose updates come row by row
};

// Update k goes to row `rows[k]`. It is source[k], with each head times its element of scales[k].
struct Updates {
  int n;
  const int64_t* rows;
  TableRows source;
  TableRows scales = {};
  int64_t head_width = 1;
};

// Applies the updates in order.
using AccumulateLoop = void (*)(const Totals&, const Updates&);

// The part of a scatter that one task computes, by a plan.
struct OwnedRows {
  const Scatter& scatter;
  RowTarget target;
  Plan plan;
  int64_t width;
  Totals totals;
};

struct ScatterLoops {
  bool (*are_in_range)(IndexArray, Range entries, int64_t limit);
  // The output row of each position. False if an index is out of range.
  bool (*find_rows)(const Destinations&, Range positions, int64_t* rows);
  // Lists a batch's positions and owners, which are among these rows.
  void (*list_slots)(const Plan&, Range rows, Batch&);
  // For updates and scales of this type. Only sums of floats are scaled.
  AccumulateLoop (*accumulate)(Reduction, DType, bool is_scaled);
  void (*start)(const OwnedRows&);
  void (*finish)(const OwnedRows&);
};

struct ChoosingLoops;

struct Simd {
  const char* name;
  const ElementwiseLoops& elementwise;
  const ScatterLoops& scatters;
  const TileLoops& tiles;
  const MatMulLoops& matmul;
  const Bf16Microkernels& pairs;
  const BlockLoops& blocks;
  const FormulaLoops& formulas;
  const ChoosingLoops& choosing;
};

// The best set that the processor has, or the one that ORTWELD_CPU_ISA names if that is lower.
const Simd& simd();

// Calls body(range) on the thread pool for consecutive ranges of `grain` items.
template <class Body>
void parallel_ranges(Context& context, int64_t count, int64_t grain, Body&& body) {
  const auto task = [&](int64_t k) { body(Range{k * grain, lesser(count, (k + 1) * grain)}); };
  // A std::function allocates nothing for a reference.
  context.parallel_for(ceil_div(count, grain), std::cref(task));
}

}  // namespace ortweld::cpu
