// A long piece's rows, in tiles. Only the matrix ties a tile to the one before it, so all cores prepare them,
// and one for each head then takes them in turn.
#pragma once

#include "ops/recurrent/handlers.h"
#include "ops/recurrent/tiles_gpu.h"

namespace vdcores::delta {

struct PrepareDeltaTiles {
  static constexpr auto kName = "prepare_delta_tiles";
  using Args = delta::Args;
  /// The queries and keys of a tile, and of the one before it.
  using Scratch = TilePart[2][kValue];

  /// `inputs` has a run for each `Part` of each tile. A row of `prepared` is a `PreparedTile`.
  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<TileRecord> tiles, Stream<bf16, Core> inputs,
                      Held<bf16> gates, Held<bf16> taps, Held<bf16> constants, Sink prepared) {
    const Head head{args, gates, taps, constants};
    // Only one handler reads this, and by a counter, so it has one place.
    Writer writer;
    prepared.write([&](const Writer& only) { writer = only; });
    const auto put_in = [&](const TileRecord& tile) {
      return
          [&writer, place = tile.place](int byte, uint32_t word) { writer.put_bits(place, byte / 2, word); };
    };
    [[maybe_unused]] TileScores scores;
    VD_NO_UNROLL
    for (int index = 0; index < tiles.size; ++index) {
      const TileRecord tile = tiles[index];
      TilePart* kept = (*core.template scratch<Scratch>())[index % 2];
      VD_NO_UNROLL
      for (int part = 0; part < kParts; ++part) {
        inputs.next_run(1);
        fill(core, head, part, inputs.next(), tile.rows, [&, put = put_in(tile)](int at, uint32_t pair) {
          put(part * int{sizeof(TilePart)} + at * int{sizeof(bf16)}, pair);
          if (part < kValue) *reinterpret_cast<uint32_t*>(kept[part].elements + at) = pair;
        });
      }
      inputs.release_tile();
      if constexpr (Core::kIsGpu) {
        // A warp's work on the small matrices is long and serial, so each first gets a tile of its own.
        core.sync();
        const int warp = Core::uniform_warp(), turn = index % gpu::kComputeWarps;
        if (warp == turn) scores.multiply(kept[kQuery], kept[kKey]);
        if (warp <= turn && (turn == gpu::kComputeWarps - 1 || index == tiles.size - 1)) {
          const TileRecord own = tiles[index - turn + warp];
          scores.finish(head, own, put_in(own));
        }
      } else {
        for (int row = 0; row < tile.rows; ++row) {
          const auto [log_decay, beta] = head.gates_of(tile.first_row + row);
          const int byte = PreparedTile::kGatesAt + row * int{sizeof(Gates)};
          put_in(tile)(byte, bit_cast<uint32_t>(log_decay)), put_in(tile)(byte + 4, bit_cast<uint32_t>(beta));
        }
      }
    }
  }

 private:
  /// Calls `put(index, pair)` for all of a `TilePart`. The last row stands in for those that are missing.
  template <class Core, class Put>
  VD_DEVICE static void fill(Core& core, const Head& head, int part, const Tile<bf16>& loaded, int rows,
                             Put put) {
    constexpr int kRowsEach = kTileRows * kDim / 2 / gpu::kComputeThreads;
    const Shape& shape = head.args.shape;
    core.each(gpu::kComputeThreads, [&](unsigned item) {
      const int first = item / (kDim / 2) * kRowsEach, col = item % (kDim / 2) * 2;
      const auto input = [&](int row) {
        return word_at(loaded.at(lesser(row, rows - 1) + (part == kGate ? 0 : kEarlierRows),
                                 shape.skipped_cols(part) + col));
      };
      uint32_t pairs[kRowsEach] = {};
      if (col < shape.dim_of(part) && part == kGate) {
        VD_UNROLL
        for (int row = 0; row < kRowsEach; ++row) {
          const Pair gate = head.output_gate(unpack_pair(input(first + row)), col);
          pairs[row] = pack_pair(gate.first, gate.second);
        }
      } else if (col < shape.dim_of(part)) {
        Convolution convolution(head, part, col, [&](int back) { return input(first - back); });
        VD_UNROLL
        for (int row = 0; row < kRowsEach; ++row) pairs[row] = convolution.next(input(first + row));
      }
      VD_UNROLL
      for (int row = 0; row < kRowsEach; ++row) put(TilePart::index_of(first + row, col), pairs[row]);
    });
  }
};

/// Takes the prepared tiles of some long pieces through one head's matrix.
struct DeltaTiles {
  static constexpr auto kName = "delta_tiles";
  using Args = delta::Args;
  using Scratch = GpuTiles::Squares[2];

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<Piece> pieces, Stream<float, Core> blocks,
                      Stream<bf16, Core> tiles, Sink out, Sink new_blocks) {
    [[maybe_unused]] int turn = 0;
    for (const Piece piece : pieces) {
      blocks.next_run(args.shape.matrix_chunks());
      tiles.next_run(piece.tiles.count);
      MatrixOn<Core> matrix(args.shape);
      matrix.load(blocks);
      blocks.release_tile();
      VD_NO_UNROLL
      for (int row = kEarlierRows; row < piece.rows; row += kTileRows) {
        const auto& tile = *reinterpret_cast<const PreparedTile*>(tiles.next().data);
        const Span rows{piece.first_row + row, lesser(kTileRows, piece.rows - row)};
        if constexpr (Core::kIsGpu) {
          const Square results = GpuTiles::take_in(matrix, tile);
          const ptx::Quad gates = ptx::load_matrices(square_at(tile.parts[kGate], Core::warp() * 16));
          tiles.release_tile();
          GpuTiles::finish(results, gates, args, (*core.template scratch<Scratch>())[turn ^= 1], rows, out);
        } else {
          for (int index = 0; index < rows.size; ++index)
            take_row(matrix, args, tile, index, out, rows.begin + index);
        }
      }
      new_blocks.write([&](const Writer& to) { matrix.store(to, piece.block.first); });
    }
  }

 private:
  template <class Matrix>
  VD_DEVICE static void take_row(Matrix& matrix, const Args& args, const PreparedTile& tile, int index,
                                 const Sink& out, int row) {
    StagedRow staged{.gates = tile.gates[index]};
    for (int part = 0; part < kConvolved; ++part)
      for (int col = 0; col < kDim; ++col) staged.parts[part][col] = *tile.parts[part].at(index, col);
    matrix.step(staged);
    float squares = 0;
    for (const float value : staged.out) squares += value * value;
    for (int col = 0; col < out.cols(); col += 2)
      out.put_pair(row, col,
                   load_pair(staged.out + col) * load_pair(tile.parts[kGate].at(index, col)) *
                       norm_factor(squares, args));
  }
};

}  // namespace vdcores::delta
