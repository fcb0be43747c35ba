#include "render/mapping.h"

#include <algorithm>
#include <bitset>

#include "render/program.h"

namespace ortweld::cuda {
namespace {

int64_t padded(int64_t size) { return ceil_div(size, kProductBlock) * kProductBlock; }

// A small matrix would leave most of a block empty.
bool fills_blocks(const Shape& matrix) {
  return matrix[0] >= kProductBlock || lesser(matrix[0], matrix[1]) >= kProductBlock / 2;
}

void place_matrices(const RowProgram& body, const StageVariant& variant, Mapping& mapping) {
  std::map<std::pair<int, DType>, MatrixPlace> places;  // by source and the type of the product
  for (int id = 0; id < body.size(); ++id) {
    if (body[id].kind != Kind::matmul) continue;
    const RowInstruction& matrix = body[body[id].operands[1]];
    if (!fills_blocks(matrix.shape)) continue;
    const DType type = body[body[id].operands[0]].type == matrix.type ? matrix.type : DType::f32;
    MatrixPlace& place = places[{matrix.number, type}];
    if (place.type.empty()) {
      const int bytes = int(padded(matrix.shape[0]) * padded(matrix.shape[1]) * size_of(type));
      const bool fits = mapping.shared_bytes + bytes <= variant.shared_bytes;
      int& offset = fits ? mapping.shared_bytes : mapping.overflow_bytes;
      place = {concat("Matrix<", type_name(matrix.type), ", ", type_name(type), ", ",
                      matrix.shape[0], ", ", matrix.shape[1], ", ", fits, ", ", offset, ">"),
               matrix.number, fits};
      offset += bytes;
    }
    mapping.matrices[id] = place;
  }
}

// A lane computes every piece of a concat that any lane has in the same step. So where a step would
// span many pieces, it is made as short as they are, down to one element for each lane of a warp.
void shorten_steps(const RowProgram& body, Mapping& mapping) {
  constexpr int kManyPieces = 3;
  for (const RowInstruction& row : body.instructions) {
    if (row.kind != Kind::concat || row.size() <= 4 * kWarp) continue;
    const int count = around_axis(row.shape, row.axis).outer;
    const int64_t pieces = count * std::ssize(row.operands);
    if (pieces * mapping.lanes * mapping.longest_pack < kManyPieces * row.size()) continue;
    int lengths = 0;
    for (int operand : row.operands) lengths |= body[operand].size() / count;
    const int step = greater(lengths & -lengths, kWarp);
    mapping.longest_pack = lesser(mapping.longest_pack, step / kWarp);
    mapping.lanes = lesser(mapping.lanes, step / mapping.longest_pack);
  }
}

int64_t registers_for(const RowInstruction& row, const Mapping& mapping) {
  return ceil_div(row.size(), mapping.lanes) * (mapping.has_products() ? 2 : 1);
}

// About how many statements an instruction takes without loops.
int64_t unrolled_size(const RowProgram& body, const Mapping& mapping, int id) {
  const RowInstruction& row = body[id];
  if (row.kind == Kind::load || row.kind == Kind::view) return 0;
  const int64_t registers =
      registers_for(body[row.kind == Kind::fold ? row.operands[0] : id], mapping);
  if (row.kind == Kind::sample) return 8 * registers;
  if (row.kind != Kind::matmul) return registers;
  const int64_t depth = body[row.operands[1]].shape[0];
  return registers * (mapping.matrices.contains(id) ? ceil_div(depth, kProductBlock) : depth);
}

bool prefers_loops(const RowProgram& body, const Mapping& mapping) {
  constexpr int kMaxRepeats = 4, kLongKernel = 4 * kShortKernel;
  // A bit for each fold or product whose loop would compute a value, and one for all the stores.
  std::vector<std::bitset<64>> loops(body.size());
  int64_t unrolled = 0, executed = 0;
  for (const Store& store : body.stores) {
    loops[store.value] = 1;
    unrolled += 2 * registers_for(body[store.value], mapping);  // with a load for each element
  }
  for (int id = body.size() - 1, count = 1; id >= 0; --id) {
    if (body[id].kind == Kind::fold || body[id].kind == Kind::matmul)
      loops[id].reset().set(count++ % 64);
    for (int operand : body[id].operands) loops[operand] |= loops[id];
    unrolled += unrolled_size(body, mapping, id);
    executed += unrolled_size(body, mapping, id) * int64_t(loops[id].count());
  }
  if (widest_row(body) <= mapping.lanes * mapping.longest_pack) return false;
  return unrolled > (executed <= kMaxRepeats * unrolled ? kShortKernel : kLongKernel);
}

// A fold with many results needs no shuffles, unless a result is wanted in several places.
std::map<int, FoldLayout> lay_out_folds(const RowProgram& body, const Mapping& mapping) {
  std::map<int, FoldLayout> layouts;
  std::vector<bool> is_repeated(body.size());
  for (int id = body.size() - 1; id >= 0; --id) {
    const RowInstruction& row = body[id];
    if (row.kind == Kind::fold && (!mapping.has_loops || is_repeated[id] || row.size() < kWarp)) {
      const AroundAxis around = around_axis(body[row.operands[0]].shape, row.axis);
      layouts[id] = fold_layout(around, mapping.lanes, mapping.longest_pack);
      continue;
    }
    if (mapping.matrices.contains(id)) continue;
    for (int operand : row.operands) {
      const bool broadcasts =
          (row.kind == Kind::view || row.kind == Kind::sample) && row.size() > body[operand].size();
      if (is_repeated[id] || broadcasts || row.kind == Kind::matmul) is_repeated[operand] = true;
    }
  }
  return layouts;
}

std::vector<Origin> origins_of(const RowProgram& body, const RowInstruction& row) {
  std::vector<Origin> origins;
  if (row.kind == Kind::view) {
    for (int element : viewed_elements(row)) origins.push_back({row.operands[0], element});
  } else if (row.kind == Kind::concat) {
    const int count = around_axis(row.shape, row.axis).outer;
    for (int outer = 0; outer < count; ++outer) {
      for (int operand : row.operands) {
        const int length = body[operand].size() / count;
        for (int k = 0; k < length; ++k) origins.push_back({operand, outer * length + k});
      }
    }
  }
  return origins;
}

uint32_t piece_of(const RowProgram& body, const Mapping& mapping, int id, int element) {
  const auto mix = [](uint32_t a, uint32_t b) { return (a ^ (a >> 15)) * 0x9e3779b1 + b; };
  const RowInstruction& row = body[id];
  if (row.kind == Kind::load) return 0;
  if (row.kind == Kind::matmul) return element / int(row.shape.back());
  if (row.kind == Kind::view || row.kind == Kind::concat) {
    const Origin origin = mapping.origins[id][element];
    return mix(mapping.pieces[origin.operand][origin.element], origin.operand);
  }
  if (row.kind == Kind::fold) {
    const AroundAxis around = around_axis(body[row.operands[0]].shape, row.axis);
    element = element / around.inner * around.length * around.inner + element % around.inner;
  }
  if (row.kind == Kind::sample) element /= row.size() / body[row.operands[0]].size();
  uint32_t piece = 0;
  for (int operand : row.operands) piece = mix(piece, mapping.pieces[operand][element]);
  return piece;
}

}  // namespace

Mapping::Mapping(const Stage& stage, const StageVariant& variant)
    : longest_pack(variant.alignment == Alignment::packs ? 4 : 1), pieces(stage.body.size()) {
  const RowProgram& body = stage.body;
  // A scan has too few positions to fill a tensor core's tile, and would compound its rounding.
  if (!stage.is_scan) place_matrices(body, variant, *this);
  // Each of its lanes waits for a column of the matrix, so there should be many.
  const bool multiplies =
      std::ranges::count(body.instructions, Kind::matmul, &RowInstruction::kind) > 0;
  if (stage.is_scan && multiplies && widest_row(body) <= kMaxScanLanes) longest_pack = 1;
  lanes = has_products() ? kProductLanes : lanes_for(body, longest_pack, stage.is_scan);
  if (!has_products()) shorten_steps(body, *this);
  has_loops = prefers_loops(body, *this);
  folds = lay_out_folds(body, *this);
  for (int id = 0; id < body.size(); ++id) {
    if (stage.is_scan && body[id].kind == Kind::matmul)
      folds[id] = fold_layout({body[id].size(), 1, 1}, lanes, longest_pack);
    origins.push_back(origins_of(body, body[id]));
    for (int element = 0; has_loops && element < body[id].size(); ++element)
      pieces[id].push_back(piece_of(body, *this, id, element));
  }
}

}  // namespace ortweld::cuda
