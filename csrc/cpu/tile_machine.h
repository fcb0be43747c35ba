// One thread's state while it runs a stage over tiles of positions.
#pragma once

#include "cpu/tile_routine.h"

namespace ortweld::cpu {

// Positions whose rows are looked up together, so that the loads overlap.
struct Batch {
  static constexpr int kCapacity = 512;

  int size = 0;
  int64_t first_slot = 0;  // without a plan, slots are the positions
  bool is_planned = false;
  int64_t positions[kCapacity];
  int64_t owners[kCapacity];  // with a plan
};

// The rows that a batch's positions address in a tensor of `limit` rows.
void look_up(const StageJob& job, const Addressing& at, int64_t limit, const Batch& batch,
             int64_t* rows);

class TileMachine {
 public:
  // Takes what store k scatters, for n of the batch's positions from `first` on.
  using Sink = std::function<void(size_t k, int first, int n)>;

  TileMachine(const TileRoutine& routine, const StageJob& job);

  // Makes the stores that do not scatter, and hands over the others.
  void run(const Batch& batch, const Sink& sink);

  // For a sink: the rows themselves or, under a shortcut, where they are.
  const char* rows_in_hand(size_t k) const { return registers_[body_.stores[k].value]; }
  GatheredRows gathered(const TileRoutine::Shortcut& shortcut, int first) const;

 private:
  int64_t* rows_of(int source) const;
  char* buffer_of(int id) const { return workspace_ + routine_.values[id].buffer; }
  void compute_uniform_values();
  void evaluate(int id, int n);
  void multiply(int id, int n);
  void load(int id, const Batch& batch, int first, int n);
  void dot(int id, const Batch& batch, int first, int n);
  void widen(int id, const char* stored, int n);
  void write(size_t k, const Batch& batch, int first, int n);

  const TileRoutine& routine_;
  const RowProgram& body_;
  const StageJob& job_;
  char* workspace_;
  // Where each value's rows are: in its buffer, or in place in an input.
  std::vector<const char*> registers_;
};

}  // namespace ortweld::cpu
