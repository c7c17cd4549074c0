// How a decoding task brings its token's heads into scratch, rotated and ready for attention.
#pragma once

#include "ops/attention/heads.h"
#include "ops/attention/result.h"
#include "ops/attention/rope.h"

namespace vdcores {

/// A decoding task's scratch, for its own token and `earlier` ones.
struct TokenScratch {
  const AttentionArgs& args;
  bf16* turns;
  int earlier;

  VD_SHARED bf16* fresh(int token = 0) const { return turns + fresh_offset() + token * args.fresh_pitch(); }
  VD_SHARED bf16* queries() const { return fresh(earlier + 1); }
  /// Of a head of a slice.
  VD_SHARED bf16* place_of(int head, int token) const {
    return head < args.group ? queries() + head * args.head_pitch()
                             : fresh(token) + (head - args.group) * args.dim;
  }
  VD_SHARED bf16* gates() const { return queries() + args.group * args.head_pitch(); }
  /// Of what the warps exchange.
  VD_SHARED int spare_offset() const {
    return fresh_offset() + (earlier + 1) * args.fresh_pitch() + args.prepared_cols();
  }

 private:
  VD_SHARED int fresh_offset() const { return (earlier + 1) * 2 * args.dim; }
};

/// Brings so many keys and values into the form of a cache in fp8.
template <class Core>
VD_DEVICE void round_to_fp8(Core& core, const TokenScratch& scratch, int tokens) {
  const int pairs = scratch.args.dim / 2;
  core.each(tokens * pairs, [&](int item) {
    const int token = scratch.earlier > 0 ? item / pairs : 0;
    uint32_t* word = reinterpret_cast<uint32_t*>(scratch.fresh(token)) + (item - token * pairs);
    *word = fp8_cache::word_of(*word, word[pairs]);
  });
  core.sync();
}

/// For heads that `HeadRotator` can prepare. With `Drafts`, the task also prepares the keys and values of the
/// earlier rows of its sequence. Other tasks are appending those, and waiting for them would cost two hops.
template <bool Drafts>
struct PlainHeads {
  static constexpr auto kName = Drafts ? "verify_attention" : "decode_attention";
  static constexpr bool kHasDrafts = Drafts;

  Held<float> frequencies;
  Held<bf16> q_gain, k_gain;

  VD_DEVICE static Sinks sinks(const AttentionArgs& /*args*/, const Piece& /*piece*/) { return {}; }

  /// Prepares the queries, and `fresh` keys and values.
  template <class Core, class Slices>
  VD_DEVICE Gates prepare(Core& core, const Piece& piece, Slices& qkv, const TokenScratch& to,
                          int fresh) const {
    const AttentionArgs& args = to.args;
    const HeadRotator rotate{args, q_gain, k_gain};
    const int half = args.dim / 2;
    auto* turns = reinterpret_cast<Rotation*>(to.turns);
    core.each((to.earlier + 1) * half, [&](int item) {
      const int token = Drafts ? item / half : 0;
      turns[item] = rotate.turn(frequencies, piece.position - to.earlier + token, item - token * half);
    });
    core.sync();
    do {
      const Tile<bf16> tile = qkv.next();
      core.each_team(args.group + 2 * fresh, [&](auto& team, int job) {
        const bool is_query = job < args.group;
        const int token = is_query || !Drafts ? to.earlier : (job - args.group) >> 1;
        const int head = is_query ? job : job - 2 * token;
        const int row = piece.skipped + token - tile.first_row, first = head * args.dim - tile.first_col;
        if (Drafts && (row < 0 || row >= tile.rows || first < 0 || first >= tile.cols)) return;
        const bf16* from = reinterpret_cast<const bf16*>(tile.data) + head * args.dim;
        bf16* place = to.place_of(head, token);
        rotate(
            team, head, turns + token * half,
            [&](int col) { return Drafts ? tile.at(row, first + col) : from + col; },
            [&](int col, Pair values) { store_pair(place + col, values.first, values.second); });
      });
    } while (Drafts && qkv.has_next());
    core.sync();
    return {};
  }
};

/// The same for any heads. A task has no more ports, so the last is the keys' gain if the queries have one,
/// and else the sinks.
struct GeneralHeads {
  static constexpr auto kName = "general_decode_attention";
  static constexpr bool kHasDrafts = false;

  Held<float> frequencies;
  Held<bf16> q_gain, k_gain_or_sinks;

  VD_DEVICE Sinks sinks(const AttentionArgs& args, const Piece& piece) const {
    return Sinks::of(args, piece, last_port(!q_gain));
  }

  template <class Core, class Slices>
  VD_DEVICE Gates prepare(Core& core, const Piece& piece, Slices& qkv, const TokenScratch& to,
                          int fresh) const {
    const AttentionArgs& args = to.args;
    const Turns turns{reinterpret_cast<float*>(to.turns), frequencies.cols};
    core.each(turns.half, [&](int index) { turns.set(args, frequencies, piece.position, index); });
    core.sync();
    do {
      const Tile<bf16> tile = qkv.next();
      const SliceHeads heads{args,   reinterpret_cast<const bf16*>(tile.data),
                             q_gain, last_port(static_cast<bool>(q_gain)),
                             turns,  tile.first_col};
      core.each_team(args.group + 2 * fresh, [&](auto& team, int head) {
        if (const int col = heads.col_of(head); col < 0 || col >= tile.cols) return;
        const float scale = heads.norm_factor(team, head);
        team.each(args.dim / Octet::kSize, [&](int octet) {
          const int col = octet * Octet::kSize;
          store_octet(to.place_of(head, 0) + col, heads.octet(head, scale, col));
          if (args.gated && head < args.group)
            store_octet(to.gates() + head * args.head_pitch() + col, heads.gate(head, col));
        });
      });
    } while (qkv.has_next());
    core.sync();
    return {to.gates(), args.head_pitch()};
  }

 private:
  VD_DEVICE Held<bf16> last_port(bool is_meant) const {
    Held<bf16> port = k_gain_or_sinks;
    port.rows = is_meant ? port.rows : 0;
    return port;
  }
};

}  // namespace vdcores
