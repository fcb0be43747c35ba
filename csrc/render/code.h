// A thread's code while it is written: statements, loops, and numbers that differ between lanes.
#pragma once

#include <functional>
#include <map>

#include "render/lanes.h"

namespace ortweld::cuda {

// Beyond this, NVRTC would take minutes.
inline constexpr int kMaxStatements = 1 << 15;
// This bounds the time and memory of rendering.
inline constexpr int kMaxSlots = 1 << 24;
inline constexpr const char* kTooLong = "the program is too long for rows this wide";

struct Lines {
  template <class... Parts>
  void add(const Parts&... parts) {
    text += concat(std::string(2 * depth, ' '), parts..., '\n');
  }

  int depth = 2;
  std::string text = {};
};

// The body of a loop, or the code outside all loops.
struct Block {
  int slots;  // of a LaneMap here
  Block* outer = nullptr;
  std::string counter = {};
  std::string slot = "lane";  // an expression for the current one
  Lines lines = {};
  int size = 0;  // in statements

  // What has a name here: by position and instruction, then a pack's length and the elements.
  std::map<std::tuple<int, int, LaneMap>, std::string> values = {};
  std::map<std::tuple<int, int, int, LaneMap>, std::string> packs = {};
};

// Some steps in succession: a loop over them, or a single one in the block around it.
struct Steps {
  Block& block;
  int first, outer_slots;

  // Of a function that takes a step, and a slot of the block around the steps.
  template <class Function>
  LaneMap map(Function&& function) const {
    return LaneMap::of(block.slots, [&](int slot) {
      return function(first + slot / outer_slots, slot % outer_slots);
    });
  }
};

class Code {
 public:
  explicit Code(int lanes) : top{lanes} {}

  std::string new_name(char prefix) { return concat(prefix, names_++); }

  // Adds a statement that NVRTC takes as long over as `size` plain ones.
  void add(Block& block, int size, const std::string& statement);

  // Expressions for each lane's entry of a map, and for whether that is not 0.
  std::string number(const Block& block, const LaneMap& map);
  std::string condition(const Block& block, const LaneMap& flags);

  // Has `write` write `count` steps. One that `continues` shares a loop with the step before it.
  void for_each_step(Block& outer, int count, const std::function<bool(int)>& continues,
                     const std::function<void(const Steps&)>& write);

  Lines globals{0}, members{1};
  Lines start;  // comes before `top`
  Block top;

 private:
  std::string look_up(const Block& block, const LaneMap& offsets);

  int names_ = 0, table_entries_ = 0;
  std::map<LaneMap, std::string> tables_;
};

}  // namespace ortweld::cuda
