// How the experts' work is dealt over the cores. Each core works out its own part once the router has spoken,
// and writes it to a `LocalTable` that its later tasks and their loads follow.
//
// The rows that chose an expert form one or more *blocks*. A *unit* is a few tiles of an expert's weight
// times one block. Units go round the cores, so every core has an equal part of whichever experts are chosen,
// and the cores that share a block or a weight read it at the same time.
#pragma once

#include "ops/linear/linear.h"

namespace vdcores::experts {

enum Product : uint8_t { kGateUp, kDown, kProducts };

/// The most in a unit on a GPU, where each warp takes one.
constexpr int kUnitTiles = 8;

/// Sorted blocks are filled in *sheaves* of this many rows, which go round the cores too.
constexpr int kSheafRows = 16;

struct Unit {
  Run weights;
  Run x;
  int32_t first_row, rows;  // of the block
  int32_t first_tile;       // within the expert
};

/// What one core is told when the program is compiled. It also says where the parts of the core's table lie.
struct Plan {
  int16_t experts;
  int16_t core, cores;
  int16_t tiles[kProducts];  // of one expert
  int16_t units[kProducts];  // that this core can get
  uint8_t chosen, unit_tiles, block_shift;
  uint8_t held_shift[kProducts];  // a task holds the biases and row factors of 2^this units; 0 without any
  bool groups_blocks : 1;         // a block is one row group, and not so many plain rows
  bool renormalizes : 1;
  bool is_summed : 1;
  bool fills_sources : 1;  // for its own rows, as one core must
  bool rehearses : 1;      // the routing of a few rows, while it waits for the router
  float logit_scale;
  Span own;  // the rows whose results this core mixes; if `is_summed`, the tiles that it sums

  VD_SHARED int block_rows() const { return 1 << block_shift; }
  VD_SHARED bool sums(int product) const { return is_summed && product == kDown; }
  VD_SHARED int tiles_in_unit(int product) const { return sums(product) ? kUnitTiles : unit_tiles; }
  VD_SHARED int units_in_task(int product) const {
    return held_shift[product] > 0 ? 1 << held_shift[product] : units[product];
  }
  VD_SHARED int tasks(int product) const {
    return held_shift[product] > 0 ? (units[product] + units_in_task(product) - 1) >> held_shift[product]
                                   : lesser<int>(units[product], 1);
  }
  VD_SHARED bool lists_tiles(int product) const { return held_shift[product] > 0 || sums(product); }
  VD_SHARED int own_choices() const { return (is_summed ? 1 : own.size) * chosen; }

  // The table's parts, in their order.
  /// For each own choice, its row among the blocks, and then the bits of its weight.
  static constexpr int kPlaces = 0;
  VD_SHARED int weights_at() const { return kPlaces + own_choices(); }
  /// For each product: a `ListHead` for each task, the `Unit`s, and perhaps the number of each one's tiles.
  VD_SHARED int heads_at(int product) const {
    return weights_at() + own_choices() + (product == kDown ? words_of(kGateUp) : 0);
  }
  VD_SHARED int units_at(int product) const {
    return heads_at(product) + tasks(product) * kWordsOf<ListHead>;
  }
  VD_SHARED int tiles_at(int product) const { return units_at(product) + units[product] * kWordsOf<Unit>; }
  VD_SHARED int words() const { return heads_at(kDown) + words_of(kDown); }

 private:
  VD_SHARED int words_of(int product) const {
    return tasks(product) * kWordsOf<ListHead> +
           units[product] * (kWordsOf<Unit> + (lists_tiles(product) ? tiles_in_unit(product) : 0));
  }
};

/// One core's units of one product.
class Deal {
 public:
  struct Share {
    int block;
    Span tiles;  // within the expert
  };

  VD_DEVICE Deal(const Plan& plan, int product, int blocks)
      : plan_(plan), tiles_(plan.tiles[product]), in_block_(ceil_div<unsigned>(tiles_, plan.unit_tiles)) {
    const unsigned units = blocks * in_block_, cores = plan.cores;
    whole_rounds_ = units / cores;
    // The units that are left for the last round are halved or quartered, if there are cores for the pieces.
    const unsigned left = units - whole_rounds_ * cores;
    last_shift_ = 4 * left <= cores ? 2 : 2 * left <= cores ? 1 : 0;
    const bool has_last = static_cast<unsigned>(plan.core) < left << last_shift_;
    size_ = whole_rounds_ + (has_last && (*this)[whole_rounds_].tiles.size > 0 ? 1 : 0);
  }

  VD_DEVICE int size() const { return size_; }

  VD_DEVICE Share operator[](int round) const {
    const int shift = round < whole_rounds_ ? 0 : last_shift_, tiles = ((plan_.unit_tiles - 1) >> shift) + 1;
    const unsigned unit = round * plan_.cores + (plan_.core >> shift), block = unit / in_block_;
    const int begin = (unit - block * in_block_) * plan_.unit_tiles,
              first = begin + (plan_.core & ((1 << shift) - 1)) * tiles;
    return {static_cast<int>(block),
            {first, lesser(tiles, lesser(begin + plan_.unit_tiles, tiles_) - first)}};
  }

 private:
  const Plan& plan_;
  int tiles_;
  unsigned in_block_;
  int whole_rounds_ = 0, last_shift_ = 0, size_ = 0;
};

}  // namespace vdcores::experts
