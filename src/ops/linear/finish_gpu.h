// The usual case of `FinishProduct` on a GPU. The whole card waits for it, and a warp issues an instruction
// every five cycles or so. A thread therefore keeps to one row, and works out its addresses while the parts
// are on their way.
#pragma once

#include "runtime/cuda/compute_core.h"

namespace vdcores::gpu {

/// For parts in bf16 and whole octets, without a gate or a bias. Parts and addend are one group of `kRows`
/// rows.
class PlainFinish {
 public:
  static constexpr int kRows = 8;
  struct alignas(kUnitBytes) Scratch {
    float squares[kRows][kComputeWarps];
  };

  /// It has two places for results. The second takes them times the gain, if there is one.
  VD_DEVICE PlainFinish(const Sink& y, const Sink& gained, const Held<bf16>& gain)
      : rows_(y.rows()),
        cols_(y.cols()),
        gains_(gain.values()),
        has_gain_(gain),
        has_first_(y.places() > 0),
        has_second_(y.places() > 1 || gained.places() > 0),
        takes_outputs_(y.places() <= (gain ? 1 : 2) && gained.places() <= 1) {
    const auto open = [&](const Writer& writer) {
      takes_outputs_ = takes_outputs_ && writer.takes_units(cols_);
      return writer.units_from(row(), 0);
    };
    if (has_first_) first_ = open(y.writer(0));
    if (has_second_) second_ = open(gained.places() > 0 ? gained.writer(0) : y.writer(1));
  }

  VD_DEVICE bool takes_outputs() const { return takes_outputs_; }

  // In one pass, the threads take an octet each of as many whole tiles as they can.
  VD_DEVICE void run(int parts, int width, int chunk_tiles, Core::Stream<bf16>& products,
                     Core::Stream<float>& add, const Sink& squares, Scratch& scratch) const {
    const unsigned tile_octets = static_cast<unsigned>(width) / Octet::kSize,
                   chunk_octets = chunk_tiles * tile_octets;
    const auto tiles_in = [inverse = quotient(1, static_cast<float>(tile_octets))](unsigned octets) {
      return static_cast<unsigned>((static_cast<float>(octets) + 0.5F) * inverse);
    };
    const unsigned first_octet = static_cast<unsigned>(ptx::thread_index()) / kRows,
                   pass_octets = tiles_in(kComputeThreads / kRows) * tile_octets;
    const unsigned first_part =
        (first_octet + tiles_in(first_octet) * tile_octets * (parts - 1)) * kRows + row();
    const unsigned octets =
        row() < rows_ && first_octet < pass_octets ? static_cast<unsigned>(cols_) / Octet::kSize : 0;
    const bool has_addend = !add.empty();
    const Target squares_aim = squares.aim(row(), 0);

    float sum = 0;
    VD_NO_UNROLL
    for (unsigned first = 0; !products.empty(); first += chunk_octets) {
      const float* terms = (has_addend ? add.front() : add.landed()) + 4 * (2 * kRows * first_octet + row());
      const ptx::Quad* from = reinterpret_cast<const ptx::Quad*>(products.front()) + first_part;
      VD_NO_UNROLL
      for (unsigned octet = first + first_octet; octet < lesser(first + chunk_octets, octets);
           octet += pass_octets, from += pass_octets * parts * kRows,
                    terms += pass_octets * Octet::kSize * kRows) {
        Octet value = sum_of_parts(from, parts, tile_octets * kRows);
        if (has_addend) value = value + load_octet(terms, terms + 4 * kRows);
        if (has_first_) first_.put_octet(0, octet, value);
        if (has_gain_) {
          sum += sum_of_squares(value);
          value = zip(value, load_octet(gains_ + octet * Octet::kSize), [](Pair a, Pair b) { return a * b; });
        }
        if (has_second_) second_.put_octet(0, octet, value);
      }
      products.pop();
      if (has_addend) add.pop();
    }
    if (!has_gain_) return;
    sum = sum_by_rows(sum, scratch);
    if (ptx::thread_index() < rows_) squares.put_pair(squares_aim, row(), 0, {sum, 0});
  }

 private:
  /// Neighbouring threads take neighbouring rows, which is how grouped tensors lie.
  VD_DEVICE static int row() { return ptx::thread_index() & (kRows - 1); }

  /// A part is added while the next is read.
  VD_DEVICE static Octet sum_of_parts(const ptx::Quad* from, int parts, unsigned apart) {
    const auto values = [](const ptx::Quad& unit) {
      return Octet{unpack_pair(unit.x), unpack_pair(unit.y), unpack_pair(unit.z), unpack_pair(unit.w)};
    };
    ptx::Quad next = from[parts > 1 ? apart : 0];
    Octet total = values(ptx::Quad{*from});
    from += apart;
    VD_NO_UNROLL
    for (int left = parts - 1; left > 0; --left) {
      const Octet part = values(next);
      if (left > 1) next = *(from += apart);
      total = total + part;
    }
    return total;
  }

  VD_DEVICE static float sum_by_rows(float mine, Scratch& scratch) {
    float (&of_row)[kComputeWarps] = scratch.squares[row()];
    mine = combine_lanes<kRows, ptx::kWarpSize>(mine, Plus{});
    if (lane_index() < kRows) of_row[Core::warp()] = mine;
    Core::sync();
    const Octet all = load_octet(of_row, of_row + 4);
    const Pair sum = (all.pairs[0] + all.pairs[1]) + (all.pairs[2] + all.pairs[3]);
    return sum.first + sum.second;
  }

  const int rows_, cols_;
  const bf16* const gains_;
  const bool has_gain_, has_first_, has_second_;
  bool takes_outputs_;
  UnitWriter first_, second_;
};

}  // namespace vdcores::gpu
