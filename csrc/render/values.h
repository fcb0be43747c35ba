// Writes the statements that compute a stage's values, as they are asked for.
//
// A request names the element that each lane wants in one register. A view only changes what is
// asked of its operand, so slices and broadcasts end up in a load's address, or find a register
// that is already there. A request that is the same in each iteration of a loop is met before the
// loop.
#pragma once

#include "render/code.h"
#include "render/mapping.h"

namespace ortweld::cuda {

// With products, rows up to this width leave room for 512 threads, and wider ones for 256.
inline constexpr int kLightWidth = 64;

struct Request {
  Block* block;
  int position;  // among those that the thread has in flight
  LaneMap elements;

  Request with(LaneMap others) const { return {block, position, std::move(others)}; }
  Request shifted(int by) const {
    return with(elements.map([&](int element) { return element + by; }));
  }
};

class ValueWriter {
 public:
  ValueWriter(const RowProgram& body, const Mapping& mapping, Code& code, int positions)
      : body_(body), mapping_(mapping), code_(code), positions_(positions) {}

  // An expression for the register.
  std::string value(int id, Request request);

  // Whether a step of `block` should share a loop with the one before, given the element of a value
  // that each slot wants in each step.
  bool shares_loop(int id, const Block& block, int step,
                   const std::function<int(int, int)>& element) const;

  // A pointer to the row that a position addresses in `tensor`, which is a source or a target.
  std::string row_pointer(const std::string& tensor, DType type, int width, const Addressing& at,
                          int position);

  // Rows that take work to find are found once for a position, by one lane.
  Lines look_up;
  std::map<std::string, int> lookups;  // by tensor
  bool uses_position = false;
  // What loads take: those of shared rows that are made once, those that come first, and the rest.
  int held_registers = 0, early_registers = 0, late_registers = 0;

 private:
  void count_work(const Block& block);
  std::string compute(int id, const Request& request);
  std::string define(int id, Block& block, const std::string& expression);
  std::string merge(int id, Block& block, const std::string& known, const LaneMap& takes,
                    const std::string& other);
  std::string move(int id, const Request& request);
  std::string fetch(int id, const Request& request, std::span<const LaneMap> registers);
  std::string fetch_fold(int id, const Request& request);
  std::string fold(int id, const Request& request, int group);
  std::string dot(int id, const Request& request);
  std::string sample(int id, const Request& request);
  std::string fetch_product(int id, const Request& request);
  void multiply(int id, Block& block, const LaneMap& starts, int count, bool loops);
  void forget_loads();
  std::string load(int id, const Request& request);
  std::string load_by_index(int id, const Request& request);
  std::string load_pack(const RowInstruction& row, const Request& firsts, int length);
  std::string row_number(const std::string& tensor, const Addressing& at, int position);

  const RowProgram& body_;
  const Mapping& mapping_;
  Code& code_;
  const int positions_;
  int depth_ = 0;
  int64_t slots_ = 0;                                            // of all requests so far
  std::map<std::pair<std::string, int>, std::string> pointers_;  // by tensor and position
};

}  // namespace ortweld::cuda
