#pragma once

#include "ops/attention/attend_cpu.h"
#include "ops/attention/attend_gpu.h"
#include "ops/attention/rope.h"

namespace vdcores {

// `Dim` is a head size of 64 or 128 with up to eight query heads for each KV head, or `kAnyHeads`.
template <class Core, int Dim, bool Fp8>
using AttendOn = std::conditional_t<Core::kIsGpu, gpu::Attend<Dim, Fp8>, cpu::Attend>;

/// One new token of each sequence, with RoPE and the append in the same task. The pages are read as
/// they were before the step, so they can run ahead; the new key and value come with the query.
template <int Dim, bool Fp8 = false>
struct DecodeAttention {
  static constexpr auto kName = "decode_attention";
  static constexpr int kVariant = Dim;
  static constexpr auto kDetail = Fp8 ? "fp8" : "";
  using Args = AttentionArgs;

  /// Of scratch: the turns, the rotated key and value, and the rotated query heads.
  VD_SHARED static int staged_elements(const Args& args) {
    return args.group * args.head_pitch() + 4 * args.dim;
  }

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& given, Records<Piece> pieces, Stream<bf16, Core> pages,
                      Stream<bf16, Core> qkv, Held<float> frequencies, Held<bf16> q_gain, Held<bf16> k_gain,
                      Sink out, Sink cache) {
    for (const Piece& piece : pieces) {
      // Made for each piece, or all that follows from them is hoisted out of the loop and spilled.
      const Args args = given.with_dim<Dim>();
      const HeadRotator rotate{args, q_gain, k_gain};
      auto* turns = core.template scratch<Rotation>();
      bf16* fresh = core.template scratch<bf16>() + 2 * args.dim;
      bf16* queries = fresh + 2 * args.dim;
      pages.next_run();
      qkv.next_run();
      const bool appends = piece.cache_row >= 0;
      const AttendOn<Core, Dim, Fp8> attend(args, piece, out);
      core.each(args.dim / 2,
                [&](int index) { turns[index] = rotate.turn(frequencies, piece.position, index); });
      core.sync();
      const auto* slice = reinterpret_cast<const bf16*>(qkv.next().data);
      core.each_team(args.group + (appends ? 2 : 0), [&](auto& team, int index) {
        bf16* to = index < args.group ? queries + index * args.head_pitch()
                                      : fresh + (index - args.group) * args.dim;
        rotate(team, slice, index, turns,
               [&](int col, Pair values) { store_pair(to + col, values.first, values.second); });
      });
      core.sync();
      auto* words = reinterpret_cast<uint32_t*>(fresh);
      if constexpr (Fp8) {
        core.each(appends ? args.dim / 2 : 0, [&](int pair) {
          words[pair] = fp8_cache::word_of(words[pair], words[args.dim / 2 + pair]);
        });
        core.sync();
      }
      attend.token(queries, appends ? fresh : nullptr, pages,
                   core.template scratch<bf16>() + staged_elements(args));
      if (appends)
        core.each(Fp8 ? args.dim / 2 : args.dim, [&](int pair) {
          const int col = piece.pages.column + 2 * pair;
          if constexpr (Fp8) {
            cache.write([&](const Writer& writer) { writer.put_bits(piece.cache_row, col, words[pair]); });
          } else {
            cache.put_pair(piece.cache_row, col, load_pair(fresh + 2 * pair));
          }
        });
    }
  }
};

/// Any mix of prompts and single tokens, after `RotateAndAppend`. Prompts take more registers than a kernel
/// with narrow products has.
template <int Dim, bool Fp8 = false, bool Prompts = true>
struct CausalAttention {
  static constexpr auto kName = Prompts ? "attention" : "token_attention";
  static constexpr int kVariant = Dim;
  static constexpr auto kDetail = Fp8 ? "fp8" : "";
  using OnCpu = CausalAttention<Dim, Fp8>;
  using Args = AttentionArgs;

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& given, Records<Piece> pieces, Stream<bf16, Core> pages,
                      Stream<bf16, Core> queries, Sink out) {
    // A list has its prompts first. One loop for both kinds would keep the registers of both.
    int index = 0;
    if constexpr (Prompts)
      for (; index < pieces.size && pieces[index].is_prompt; ++index) {
        pages.next_run();
        queries.next_run();
        AttendOn<Core, Dim, Fp8>::tokens(given, pieces[index], queries, pages, out);
      }
    for (; index < pieces.size; ++index) {
      const Args args = given.with_dim<Dim>();
      pages.next_run();
      queries.next_run();
      const AttendOn<Core, Dim, Fp8> attend(args, pieces[index], out);
      attend.token(reinterpret_cast<const bf16*>(queries.next().data), nullptr, pages,
                   core.template scratch<bf16>());
      core.sync();
    }
  }
};

template <int Dim, bool Fp8 = false>
using TokenAttention = CausalAttention<Dim, Fp8, false>;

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
