#pragma once

#include "ops/attention/attend_cpu.h"
#include "ops/attention/attend_gpu.h"
#include "ops/attention/rope.h"

namespace vdcores {

template <class Core, int MaxDim>
using AttendOn = std::conditional_t<Core::kIsGpu, gpu::Attend<MaxDim>, cpu::Attend>;

/// One new token of each sequence, with RoPE and the append in the same task. The pages are read as
/// they were before the step, so they can run ahead; the new key and value come with the query.
template <int MaxDim>
struct DecodeAttention {
  static constexpr auto kName = "decode_attention";
  static constexpr int kVariant = MaxDim;
  using Args = AttentionArgs;

  /// The rotated query heads, key and value.
  VD_SHARED static int staged_elements(const Args& args) {
    return args.group * args.head_pitch() + 2 * args.dim;
  }

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<Piece> pieces, Stream<bf16, Core> pages,
                      Stream<bf16, Core> qkv, Held<float> frequencies, Held<bf16> q_gain, Held<bf16> k_gain,
                      Sink out, Sink cache) {
    const HeadRotator rotate{args, frequencies, q_gain, k_gain};
    bf16* queries = core.template scratch<bf16>();
    bf16* fresh = queries + args.group * args.head_pitch();
    for (const Piece& piece : pieces) {
      pages.next_run();
      qkv.next_run();
      const bool appends = piece.cache_row >= 0;
      const bf16* slice = qkv.next().at(0, 0);
      core.each_team(args.group + (appends ? 2 : 0), [&](auto& team, int index) {
        bf16* to = index < args.group ? queries + index * args.head_pitch()
                                      : fresh + (index - args.group) * args.dim;
        rotate(team, slice, index, piece.position,
               [&](int col, Pair values) { store_pair(to + col, values.first, values.second); });
      });
      core.sync();
      AttendOn<Core, MaxDim>::token(core, args, piece, queries, appends ? fresh : nullptr, pages,
                                    queries + staged_elements(args), out);
      if (appends)
        core.each(args.dim, [&](int pair) {
          cache.put_pair(piece.cache_row, piece.pages.column + 2 * pair, load_pair(fresh + 2 * pair));
        });
      core.sync();
    }
  }
};

/// Any mix of prompts and single tokens, after `RotateAndAppend`.
template <int MaxDim>
struct CausalAttention {
  static constexpr auto kName = "attention";
  static constexpr int kVariant = MaxDim;
  using Args = AttentionArgs;

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<Piece> pieces, Stream<bf16, Core> pages,
                      Stream<bf16, Core> queries, Sink out) {
    using Attend = AttendOn<Core, MaxDim>;
    for (const Piece& piece : pieces) {
      pages.next_run();
      queries.next_run();
      if (piece.queries.count > 1) {
        Attend::tokens(args, piece, queries, pages, out);
      } else {
        Attend::token(core, args, piece, queries.next().at(0, 0), nullptr, pages,
                      core.template scratch<bf16>(), out);
        core.sync();
      }
    }
  }
};

/// Joins the partial results of some heads, each by its share of the softmax.
struct MergeAttention {
  static constexpr auto kName = "merge_attention";
  using Args = AttentionArgs;

  struct Running {
    Pair sum;
    float top, total;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<Merge> merges, Stream<float, Core> partials,
                      Sink out) {
    const int dim = args.dim, heads = out.cols() / dim;
    for (const Merge merge : merges) {
      partials.next_run();
      while (partials.has_next()) {
        const Tile<float> tile = partials.next();
        // A thread meets the same pairs in every tile, so nobody else touches their running sums.
        core.each(heads, dim / 2, [&](int head, int pair) {
          Running& kept = core.template scratch<Running>()[head * (dim / 2) + pair];
          Running now = tile.first_row == 0 ? Running{{0, 0}, kVeryNegative, 0} : kept;
          for (int row = 0; row < tile.rows; ++row) {
            const float* partial = tile.at(row, head * args.partial_pitch());
            const float top = fmaxf(now.top, partial[dim]);
            const float fade = exponential(now.top - top), weight = exponential(partial[dim] - top);
            now = {now.sum * fade + load_pair(partial + 2 * pair) * weight, top, now.total * fade + weight};
          }
          kept = now;
          if (!partials.has_next())
            out.put_pair(merge.row, head * dim + 2 * pair, now.sum * quotient(1, now.total));
        });
      }
    }
  }
};

}  // namespace vdcores
