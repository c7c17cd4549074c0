// Attention with all its options. The handlers of handlers.h do the commonest case in fewer instructions.
#pragma once

#include "ops/attention/handlers.h"
#include "ops/attention/heads.h"
#include "ops/attention/large_gpu.h"

namespace vdcores {

// `Dim` is 64 with up to eight query heads for each KV head, 256, 512, or `kAnyHeads` for the other small
// ones.
template <int Dim, bool Fp8>
using GeneralOnGpu =
    std::conditional_t<is_large_head(Dim), gpu::AttendLarge<Dim, Fp8>, gpu::Attend<Dim, Fp8>>;
template <class Core, int Dim, bool Fp8>
using GeneralOn = std::conditional_t<Core::kIsGpu, GeneralOnGpu<Dim, Fp8>, cpu::Attend>;

/// Where a decoding task's warps leave their sums in scratch. Large ones replace the queries, or sixteen
/// heads of 512 would not fit a card with 100 KB.
template <int Dim>
VD_SHARED int spare_offset(const AttentionArgs& args) {
  return DecodeAttention<Dim>::staged_elements(args) -
         (is_large_head(Dim) ? args.group * args.head_pitch() : 0);
}

/// As `DecodeAttention`. A task has no more ports, so the last is the keys' gain if the queries have one, and
/// else the sinks.
template <int Dim, bool Fp8 = false>
struct GeneralDecodeAttention {
  static constexpr auto kName = "general_decode_attention";
  static constexpr int kVariant = Dim;
  static constexpr bool kHasLargeHeads = is_large_head(Dim);
  static constexpr auto kDetail = Fp8 ? "fp8" : "";
  using OnCpu = GeneralDecodeAttention<kAnyHeads, Fp8>;
  using Args = AttentionArgs;

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& given, Records<Piece> pieces, Stream<bf16, Core> pages,
                      Stream<bf16, Core> qkv, Held<float> frequencies, Held<bf16> q_gain,
                      Held<bf16> k_gain_or_sinks, Sink out, Sink cache) {
    Held<bf16> k_gain = k_gain_or_sinks, sinks = k_gain_or_sinks;
    k_gain.rows = q_gain ? k_gain.rows : 0, sinks.rows -= k_gain.rows;
    for (const Piece& piece : pieces) {
      const Args args = given.with_dim<Dim>();
      const Turns turns{core.template scratch<float>(), frequencies.cols};
      bf16* fresh = core.template scratch<bf16>() + 2 * args.dim;
      bf16* queries = fresh + 2 * args.dim;
      pages.next_run();
      qkv.next_run();
      const bool appends = piece.cache_row >= 0;
      const GeneralOn<Core, Dim, Fp8> attend(args, piece, out);
      core.each(turns.half, [&](int index) { turns.set(args, frequencies, piece.position, index); });
      core.sync();
      const SliceHeads heads{args, reinterpret_cast<const bf16*>(qkv.next().data), q_gain, k_gain, turns};
      auto* words = reinterpret_cast<uint32_t*>(fresh);
      core.each_team(args.group + (appends ? 1 : 0), [&](auto& team, int head) {
        bf16* to = head < args.group ? queries + head * args.head_pitch() : fresh;
        const auto put = [&](int col, const Octet& values) { store_octet(to + col, values); };
        if (head < args.group) return heads.query(team, head, put);
        heads.key_and_value(team, Fp8, put, [&](int col, uint32_t word) { words[col / 2] = word; });
      });
      core.sync();
      attend.token(queries, appends ? fresh : nullptr, pages,
                   core.template scratch<bf16>() + spare_offset<Dim>(args), Sinks::of(args, piece, sinks),
                   [&] { return Gates{heads.slice + args.dim, args.query_pitch()}; });
      core.each(appends ? args.cached_cols() / 2 : 0, [&](int pair) {
        const CachePlace to = args.place_in_cache(piece.cache_row, 2 * pair);
        cache.write(
            [&](const Writer& writer) { writer.put_bits(to.row, piece.pages.column + to.col, words[pair]); });
      });
    }
  }
};

/// As `CausalAttention`. A piece's gates are the chunks after those of its queries.
template <int Dim, bool Fp8 = false>
struct GeneralCausalAttention {
  static constexpr auto kName = "general_attention";
  static constexpr int kVariant = Dim;
  static constexpr bool kHasLargeHeads = is_large_head(Dim);
  static constexpr auto kDetail = Fp8 ? "fp8" : "";
  using OnCpu = GeneralCausalAttention<kAnyHeads>;
  using Args = AttentionArgs;

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& given, Records<Piece> pieces, Stream<bf16, Core> pages,
                      Stream<bf16, Core> queries, Held<bf16> sinks, Sink out) {
    const auto sinks_of = [&](const Piece& piece) { return Sinks::of(given, piece, sinks); };
    int index = 0;
    for (; index < pieces.size && pieces[index].is_prompt; ++index) {
      pages.next_run();
      queries.next_run();
      GeneralOn<Core, Dim, Fp8>::tokens(given, pieces[index], queries, pages, out, sinks_of(pieces[index]));
    }
    for (; index < pieces.size; ++index) {
      const Args args = given.with_dim<Dim>();
      const auto next_chunk = [&] { return reinterpret_cast<const bf16*>(queries.next().data); };
      pages.next_run();
      queries.next_run();
      const GeneralOn<Core, Dim, Fp8> attend(args, pieces[index], out);
      attend.token(next_chunk(), nullptr, pages, core.template scratch<bf16>(), sinks_of(pieces[index]),
                   [&] { return Gates{next_chunk(), args.head_pitch()}; });
      core.sync();
    }
  }
};

}  // namespace vdcores
