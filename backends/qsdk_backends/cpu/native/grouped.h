// A grouped weight in the spec's layout. A vector lane is always an output, so nothing is summed across lanes.
#pragma once
#include "lattice.h"

namespace qsdk {
namespace {

constexpr int CHUNK = 256;  // the most columns that are decoded at once

// Room for a chunk of a lattice's codes.
struct Expanded {
  alignas(64) uint32_t words[CHUNK / 8 * TILE];
};

struct Grouped {
  const Call& call;
  const float* table;
  int64_t words, groups, super_groups;
  int centre;  // codecs yield code - centre, which keeps sums small and most zeros at 0
  bool has_zeros, has_offsets;
  int span;  // columns that surely share a group and fit a chunk; 0 if groups split the codecs' steps

  // Bytes take any centre at no cost, so `for_bytes` makes it the zero point, if that is a small one that all groups
  // have.
  explicit Grouped(const Call& call, bool for_bytes = false) : call(call), table((const float*)call.tensors[TABLE]) {
    words = code_words(call);
    groups = ceil_div(call.k, call.group_size);
    super_groups = call.super_size ? ceil_div(call.k, call.super_size) : 0;
    centre = table || call.float_codes ? 0 : 1 << (call.bits - 1);
    if (for_bytes && !call.tensors[ZEROS] && call.zero_point < centre) centre = call.zero_point;
    has_zeros = call.tensors[ZEROS] || call.zero_point != centre;
    has_offsets = call.tensors[OFFSETS];
    span = groups == 1 ? 128 : min(128, call.group_size & -call.group_size);
    if (span < 8 || (table && call.bits != 4)) span = 0;
  }

  const uint32_t* codes(int64_t tile) const { return (const uint32_t*)call.tensors[CODES] + tile * words * TILE; }

  // The plain codes of up to a chunk of columns. `first` is a multiple of 32.
  INLINE const uint32_t* codes(int64_t tile, int64_t first, int count, Expanded& room) const {
    if (!call.points) return codes(tile) + first / 32 * call.bits * TILE;
    (call.vector_length == 4 ? expand<4> : expand<8>)(call, codes(tile), first, count, room.words);
    return room.words;
  }

  // For the tile's 64 outputs. Zeros and offsets are written only if the weight has them.
  INLINE void read_group(int64_t tile, int64_t group, float* scale, float* zero, float* offset) const {
    read_factors(SCALES, SUPER_SCALES, tile, group, scale);
    if (has_offsets) read_factors(OFFSETS, SUPER_OFFSETS, tile, group, offset);
    if (!has_zeros) return;
    auto* zeros = (const uint8_t*)call.tensors[ZEROS];
    if (zeros) prefetch(zeros, (tile * groups + group + AHEAD) * TILE);
    UNROLLED_FOR (int i = 0; i < TILE; i += LANES) {
      const Ints stored = zeros ? widen(zeros + (tile * groups + group) * TILE + i) : Ints{} + int(call.zero_point);
      store(zero + i, to_floats(stored - centre));
    }
  }

  static constexpr int AHEAD = 16;  // groups

  static INLINE void read_reals(Type type, const void* base, int64_t index, float* to, int ahead = AHEAD) {
    with_constant(type, [&](Type known) INLINED {
      UNROLLED_FOR (int line = 0; line < TILE * size_of(known); line += 64)
        prefetch_far(base, (index + ahead * TILE) * size_of(known) + line);
      UNROLLED_FOR (int i = 0; i < TILE; i += LANES) store(to + i, load_as(known, base, index + i));
    });
  }

  INLINE void read_factors(Part part, Part super_part, int64_t tile, int64_t group, float* to) const {
    const int64_t index = (tile * groups + group) * TILE;
    if (!super_groups) return read_reals(call.scale_type, call.tensors[part], index, to);
    const int64_t super_group = uint32_t(group * call.group_size) / uint32_t(call.super_size);
    read_reals(call.scale_type, call.tensors[super_part], (tile * super_groups + super_group) * TILE, to);
    read_narrow(call.tensors[part], index, to, to);
  }

  // A group's scales or offsets, from those of its super-group.
  INLINE void read_narrow(const void* part, uint64_t index, const float* wide, float* to) const {
    auto times = [&](const auto& narrow) INLINED {
      UNROLLED_FOR (int i = 0; i < TILE; i += LANES) store(to + i, load<Floats>(wide + i) * narrow(i));
    };
    if (call.points) {
      const uint32_t *fields = (const uint32_t*)part + index / (8 * TILE) * TILE, shift = index / TILE % 8 * 4;
      prefetch(fields, 8 * TILE + shift * 8);
      return times([&](int i) INLINED { return to_floats((Ints)(load<Words>(fields + i) >> shift & 15) * 2 + 1); });
    }
    prefetch(part, index + 3 * AHEAD * TILE);
    if (call.float_scales) times([&](int i) INLINED { return load_e4m3((const uint8_t*)part + index + i); });
    else times([&](int i) INLINED { return to_floats(widen((const int8_t*)part + index + i)); });
  }
};

// Walks through a tile's groups. A weight is its level, less the centre, times the scale, plus the shift.
class Terms {
 public:
  INLINE Terms(const Grouped& weight, int64_t tile)
      : weight(weight),
        call(weight.call),
        index(tile * weight.groups * TILE),
        wide_index(tile * weight.super_groups * TILE) {}

  // Whether a group starts at this column. Its shifts are written only if the weight has zeros or offsets.
  INLINE bool advance(int64_t column, float* scale, float* shift) {
    if (column != next || column >= call.k) return false;
    if (weight.super_groups && column == next_wide) {
      Grouped::read_reals(call.scale_type, call.tensors[SUPER_SCALES], wide_index, wide[0], 4);
      if (weight.has_offsets) Grouped::read_reals(call.scale_type, call.tensors[SUPER_OFFSETS], wide_index, wide[1], 4);
      next_wide += call.super_size, wide_index += TILE;
    }
    read(call.tensors[SCALES], wide[0], scale);
    if (weight.has_offsets) read(call.tensors[OFFSETS], wide[1], shift);
    if (weight.has_zeros) {
      auto* zeros = (const uint8_t*)call.tensors[ZEROS];
      if (zeros) prefetch(zeros, index + Grouped::AHEAD * TILE);
      UNROLLED_FOR (int i = 0; i < TILE; i += LANES) {
        const Floats below =
            to_floats(weight.centre - (zeros ? widen(zeros + index + i) : Ints{} + int(call.zero_point)));
        store(shift + i,
              multiply_add(below, load<Floats>(scale + i), weight.has_offsets ? load<Floats>(shift + i) : Floats{}));
      }
    }
    next += call.group_size, index += TILE;
    return true;
  }

 private:
  const Grouped weight;
  const Call& call;
  int64_t index, wide_index, next = 0, next_wide = 0;
  alignas(64) float wide[2][TILE] = {};

  INLINE void read(const void* part, const float* factors, float* to) const {
    if (weight.super_groups) weight.read_narrow(part, index, factors, to);
    else Grouped::read_reals(call.scale_type, part, index, to);
  }
};

}  // namespace
}  // namespace qsdk
