#include "render/program.h"

#include <algorithm>
#include <map>

#include "core/schedule.h"

namespace ortweld::cuda {
namespace {

constexpr int kSharedMemoryBudget = 40 << 10;

// Value n is `vn`, an array over the thread's elements. Inside a per-element branch the same
// names stand for arrays of one.
class Renderer {
 public:
  explicit Renderer(const Program& program) : program_(program), geometry_(geometry_of(program)) {}

  std::string render() {
    const std::vector<Pass> passes = schedule(program_);
    line("constexpr int kThreads = ", geometry_.block_threads, ";");
    line(
        "#include \"cuda/fused_prelude.cuh\"\nusing namespace ortweld;\nusing namespace "
        "ortweld::cuda;");
    line("struct Arguments {\nconst void* inputs[",
         std::max<size_t>(program_.input_types.size(), 1), "];");
    line("void* outputs[", program_.outputs.size(), "];\nMeeting* meeting;");
    for (size_t k = 0; k < passes.size(); ++k)
      line("Walk<", walk_size(passes[k]), "> walk", k, ";");
    line(
        "};\ntemplate <int kLength, bool kStrided>\nORTWELD_INLINE void run(const Arguments& a) {");
    for (int id = 0; id < program_.size(); ++id) {
      if (program_[id].kind != Kind::constant) continue;
      line("const Uniform<", wide(id), "> v", id, "{", constant_expression(program_[id]), "};");
    }
    for (size_t k = 0; k < passes.size(); ++k) render_pass(passes[k], k);
    line("}");
    render_entry(Variant::dense, geometry_.pack_length, false);
    render_entry(Variant::strided, geometry_.pack_length, true);
    render_entry(Variant::any, 1, true);
    return std::move(text_);
  }

 private:
  template <class... Parts>
  void line(const Parts&... parts) {
    text_ += concat(parts..., '\n');
  }

  static size_t walk_size(const Pass& pass) { return std::max<size_t>(pass.inputs.size(), 1); }
  std::string_view wide(int id) const { return type_name(wide_type(program_[id].type)); }
  bool is_uniform(int id) const {
    return program_[id].kind == Kind::constant || program_[id].kind == Kind::reduce;
  }
  void declare(int id, std::string_view name = "v") {
    line("Pack<", wide(id), ", kLength> ", name, id, "{};");
  }

  void render_entry(Variant variant, int length, bool strided) {
    line("extern \"C\" __global__ void __launch_bounds__(", geometry_.block_threads, ") ",
         kKernelNames[int(variant)], "(const __grid_constant__ Arguments a) { run<", length, ", ",
         strided, ">(a); }");
  }

  void render_pass(const Pass& pass, size_t number) {
    pass_ = &pass;
    const int id = pass.reduction;
    const std::string walk = concat("a.walk", number), tiles = concat("tiles", number);
    line("const int64_t ", tiles, " = tile_count<kLength>(", walk, ".space);");
    if (id >= 0) {
      line("using F", id, " = Folder<Fold::", kFoldNames[int(program_[id].fold)], ", ", wide(id),
           ">;");
      line("F", id, "::Total total", id, " = F", id, "::identity();");
    }
    line("for (int64_t tile = blockIdx.x; tile < ", tiles, "; tile += gridDim.x) {");
    // Passes alternate direction, so that each starts on what the last one left in the cache.
    line("const Cursor<kLength, kStrided, ", walk_size(pass), "> at(", walk, ", ",
         number % 2 ? tiles + " - 1 - tile" : "tile", ");");
    render_steps(pass.steps, false);
    for (size_t k = 0; k < pass.results.size(); ++k) {
      const int result = pass.results[k];
      if (id >= 0) {
        line("at.template fold<F", id, ">(total", id, ", v", result, ");");
      } else {
        line("at.template store<", type_name(program_[result].type), ">(a.outputs[", k, "], v",
             result, ");");
      }
    }
    line("}");
    if (id >= 0) {
      line("const Uniform<", wide(id), "> v", id, "{F", id, "::finish(fold_grid<F", id, ">(total",
           id, ", a.meeting, ", number, "), ", walk, ".space.count)};");
    }
  }

  void render_steps(const std::vector<int>& steps, bool diverged) {
    for (int id : steps) {
      const Instruction& instruction = program_[id];
      if (is_uniform(id)) continue;
      declare(id);
      if (instruction.kind == Kind::input) {
        line("v", id, " = at.template load<", type_name(instruction.type), ">(a.inputs[",
             instruction.number, "], ",
             std::ranges::find(pass_->inputs, instruction.number) - pass_->inputs.begin(), ");");
      } else if (instruction.has_sides()) {
        render_select(id, diverged);
      } else {
        std::vector<std::string> operands;
        for (int operand : instruction.operands) operands.push_back(concat("v", operand, "[j]"));
        line("EACH(j) v", id, "[j] = ", expression(instruction, operands), ";");
      }
    }
  }

  // Once a warp has diverged it cannot vote, so selects within a branch are branches too.
  void render_select(int id, bool diverged) {
    const Strategy strategy = diverged ? Strategy::branch : program_[id].strategy;
    line("{");
    if (strategy == Strategy::branch) {
      render_branch(id);
    } else if (strategy == Strategy::compact && reserve_shared_memory(id)) {
      render_compact(id);
    } else {
      render_blend(id, strategy != Strategy::predicate);
    }
    line("}");
  }

  void render_blend(int id, bool votes) {
    const std::vector<int>& operands = program_[id].operands;
    for (Which k : kBothSides) {
      const std::string_view name = k == kIfTrue ? "yes" : "no";
      declare(id, name);
      if (votes) line("if (warp_has<kLength>(v", operands[0], ", ", k == kIfTrue, "))");
      line("{");
      render_steps(pass_->sides.at(id)[k].steps, false);
      line("EACH(j) ", name, id, "[j] = v", result_of(program_[id], k), "[j];\n}");
    }
    line("EACH(j) v", id, "[j] = blend(v", operands[0], "[j] != 0, yes", id, "[j], no", id,
         "[j]);");
  }

  void render_branch(int id) {
    line("EACH(e", id, ") {");
    for (int k : captures(id))
      line("const Uniform<", wide(k), "> c", id, "_", k, "{v", k, "[e", id, "]};");
    render_one_element(id, concat("v", program_[id].operands[0], "[e", id, "] != 0"));
    line("}");
  }

  void render_compact(int id) {
    std::vector<int> shared = captures(id);
    shared.push_back(id);
    for (int k : shared) line("__shared__ ", wide(k), " s", k, "[kThreads * kLength];");
    line("const Buckets<kLength> buckets(v", program_[id].operands[0], ");\nif (buckets.mixed) {");
    for (int k : captures(id)) line("EACH(j) s", k, "[buckets.places[j]] = v", k, "[j];");
    line("__syncwarp();\n}\nEACH(e", id, ") {\nconst int place = buckets.place(e", id, ");");
    for (int k : captures(id)) {
      line("const Uniform<", wide(k), "> c", id, "_", k, "{buckets.mixed ? s", k, "[place] : v", k,
           "[e", id, "]};");
    }
    render_one_element(id, "buckets.is_true(place)");
    line("}\nif (buckets.mixed) {\nEACH(j) s", id, "[buckets.place(j)] = v", id,
         "[j];\n__syncwarp();");
    line("EACH(j) v", id, "[j] = s", id, "[buckets.places[j]];\n__syncwarp();\n}");
  }

  // An if/else over element `e` of select n, whose captures have been copied to `cn_...`.
  void render_one_element(int id, std::string_view test) {
    line("if (", test, ") {");
    for (Which side : kBothSides) {
      if (side == kIfFalse) line("} else {");
      line("constexpr int kLength = 1;");
      for (int k : captures(id)) line("const auto v", k, " = c", id, "_", k, ";");
      render_steps(pass_->sides.at(id)[side].steps, true);
      line("v", id, "[e", id, "] = v", result_of(program_[id], side), "[0];");
    }
    line("}");
  }

  std::vector<int> captures(int id) const {
    const auto& sides = pass_->sides.at(id);
    std::vector<int> ids;
    std::ranges::set_union(sides[0].captures, sides[1].captures, std::back_inserter(ids));
    std::erase_if(ids, [&](int k) { return is_uniform(k); });
    return ids;
  }

  bool reserve_shared_memory(int id) {
    int bytes = size_of(wide_type(program_[id].type));
    for (int k : captures(id)) bytes += size_of(wide_type(program_[k].type));
    bytes *= geometry_.block_threads * geometry_.pack_length;
    if (shared_bytes_ + bytes > kSharedMemoryBudget) return false;
    shared_bytes_ += bytes;
    return true;
  }

  const Program& program_;
  Geometry geometry_;
  const Pass* pass_ = nullptr;
  int shared_bytes_ = 0;
  std::string text_;
};

}  // namespace

std::string_view type_name(DType type) {
  switch (type) {
#define X(name, number, Type) \
  case DType::name:           \
    return #Type;
    ORTWELD_PROGRAM_TYPES(X)
#undef X
    default:
      fail("not a program type");
  }
}

std::string constant_expression(const Instruction& constant) {
  const std::string_view type = type_name(wide_type(constant.type));
  return concat("bit_cast<", type, ">(BitsOf<", type, ">(", constant.bits, "ull))");
}

std::string expression(const Instruction& instruction, std::span<const std::string> operands) {
  // NVRTC takes much longer over a call than over an operator.
  static const std::map<Opcode, std::string_view> kOperators{
      {Opcode::add, " + "}, {Opcode::sub, " - "}, {Opcode::mul, " * "}, {Opcode::div, " / "}};
  std::string call;
  if (instruction.kind == Kind::apply) {
    if (is_floating(instruction.type) && kOperators.contains(instruction.opcode))
      return concat(operands[0], kOperators.at(instruction.opcode), operands[1]);
    call = concat("op::", info_of(instruction.opcode).name);
  } else if (instruction.kind == Kind::cast) {
    call = concat("op::cast<", type_name(instruction.type), ", ", instruction.saturate, ">");
  } else if (instruction.kind == Kind::select) {
    call = "blend";
  }
  call += '(';
  for (const std::string& operand : operands) call += operand + ',';
  call.back() = ')';
  return call;
}

Geometry geometry_of(const Program& program) {
  int widest = 1;
  for (DType type : program.input_types) widest = std::max(widest, size_of(type));
  for (int id : program.outputs) widest = std::max(widest, size_of(program[id].type));
  // Larger blocks mean fewer of them to meet after a reduction.
  const bool reduces = std::ranges::count(program.instructions, Kind::reduce, &Instruction::kind);
  return {reduces ? 1024 : 256, widest <= 2 ? 8 : 4};
}

std::string render(const Program& program) {
  return Renderer(program.resolve(kStrategies)).render();
}

}  // namespace ortweld::cuda
