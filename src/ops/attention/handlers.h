#pragma once

#include "ops/attention/attend_cpu.h"
#include "ops/attention/attend_gpu.h"
#include "ops/attention/large_gpu.h"
#include "ops/attention/ordered_gpu.h"
#include "ops/attention/token_heads.h"

namespace vdcores {

// `Dim` is a head size of 64 or 128 with up to eight query heads for each KV head, 256, 512, or `kAnyHeads`
// for the other small ones.
template <int Dim, bool Fp8, bool Long = false, class Crew = gpu::Core>
using AttendOnGpu = std::conditional_t<is_large_head(Dim), gpu::AttendLarge<Dim, Fp8, Long>,
                                       gpu::Attend<Dim, Fp8, Long, Crew>>;
template <class Core, class OnGpu>
using AttendOn = std::conditional_t<Core::kIsGpu, OnGpu, cpu::Attend>;

/// One new token a piece, with RoPE and the append in the same task. The pages are read as they were before
/// the step, so they can run ahead; the new keys and values come with the query.
///
/// A short piece is a chain of dependent instructions that takes longer than its pages do to come. With
/// `InTurns` the two warpgroups take a core's pieces in turn, so that two such chains run at once.
/// `InOrder` is a quicker way to do what `AttentionArgs::in_order` asks for.
template <int Dim, bool Fp8 = false, class Heads = PlainHeads<false>, bool InTurns = false,
          bool InOrder = false>
struct DecodeAttention {
  static constexpr auto kName = InTurns ? "batch_attention" : Heads::kName;
  static constexpr int kVariant = Dim;
  static constexpr auto kDetail = Fp8 ? "fp8" : InOrder ? "ordered" : "";
  using OnCpu = DecodeAttention<kAnyHeads, Fp8, Heads>;
  using GpuCrew = std::conditional_t<InTurns, gpu::Warpgroup, gpu::Core>;
  using OnGpu =
      std::conditional_t<InOrder, gpu::AttendInOrder<Dim, GpuCrew>, AttendOnGpu<Dim, Fp8, false, GpuCrew>>;
  using Args = AttentionArgs;

  /// For one piece.
  VD_SHARED static int scratch_elements(const Args& args, int earlier) {
    return TokenScratch{args, nullptr, earlier}.spare_offset() + OnGpu::spare_elements(args);
  }

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& given, Records<Piece> pieces, Stream<bf16, Core> pages,
                      Stream<bf16, Core> qkv, Held<float> frequencies, Held<bf16> q_gain,
                      Held<bf16> k_gain_or_sinks, Sink out, Sink cache) {
    const Heads heads{frequencies, q_gain, k_gain_or_sinks};
    for (int index = 0; index < pieces.size; ++index) {
      // Made for each piece, or all that follows from them is hoisted out of the loop and spilled.
      const Args args = given.in_variant<Dim, Fp8>();
      const Piece& piece = pieces[index];
      bf16* scratch = core.template scratch<bf16>();
      pages.next_run();
      qkv.next_run();
      if constexpr (!InTurns) {
        attend_to(core, args, piece, pages, qkv, heads, scratch, out, cache);
      } else if (const gpu::Warpgroup crew; index % 2 == gpu::Warpgroup::index()) {
        attend_to(crew, args, piece, pages, qkv, heads, scratch + index % 2 * scratch_elements(args, 0), out,
                  cache);
      } else {
        pages.leave_to_others();
      }
    }
  }

 private:
  template <class Crew, class Chunks>
  VD_DEVICE static void attend_to(Crew& core, const Args& args, const Piece& piece, Chunks& pages,
                                  Chunks& qkv, const Heads& heads, bf16* memory, const Sink& out,
                                  const Sink& cache) {
    const TokenScratch scratch{args, memory, Heads::kHasDrafts ? piece.earlier : 0};
    const bool appends = piece.cache_row >= 0;
    const bool needs_fresh = Heads::kHasDrafts ? piece.end > piece.position - scratch.earlier : appends;
    const Fresh fresh{scratch.fresh(), needs_fresh ? scratch.earlier + 1 : 0};
    const AttendOn<Crew, OnGpu> attend(args, piece, out);
    const Gates gates = heads.prepare(core, piece, qkv, scratch, fresh.count);
    if constexpr (Fp8) round_to_fp8(core, scratch, fresh.count);
    attend.token(
        scratch.queries(), fresh, pages, scratch.turns + scratch.spare_offset(),
        [&] { return heads.sinks(args, piece); }, [&] { return gates; });
    const auto* words = reinterpret_cast<const uint32_t*>(scratch.fresh(scratch.earlier));
    core.each(appends ? args.cached_cols() / 2 : 0, [&](int pair) {
      const CachePlace to = args.place_in_cache(piece.cache_row, 2 * pair);
      cache.write(
          [&](const Writer& writer) { writer.put_bits(to.row, piece.pages.column + to.col, words[pair]); });
    });
    if (Heads::kHasDrafts) core.sync();  // the next piece may divide scratch in another way
  }
};

enum class Prompts : uint8_t {
  kNone,  // they take more registers than a kernel with narrow products has
  kInShortBlocks,
  kInLongBlocks,  // see `gpu::Attend`
};

/// Any mix of prompts and single tokens, after `RotateAndAppend` or `PrepareHeads`. A piece's gates are the
/// chunks after those of its queries.
template <int Dim, bool Fp8 = false, Prompts Kind = Prompts::kInShortBlocks>
struct CausalAttention {
  static constexpr bool kLong = Kind == Prompts::kInLongBlocks;
  static constexpr auto kName = Kind == Prompts::kNone ? "token_attention"
                                : kLong                ? "long_attention"
                                                       : "attention";
  static constexpr int kVariant = Dim;
  static constexpr bool kHasLargeTiles = kLong;
  static constexpr auto kDetail = Fp8 ? "fp8" : "";
  using OnCpu = CausalAttention<kAnyHeads, Fp8>;
  using OnGpu = AttendOnGpu<Dim, Fp8, kLong>;
  using Args = AttentionArgs;

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& given, Records<Piece> pieces, Stream<bf16, Core> pages,
                      Stream<bf16, Core> queries, Held<bf16> sinks, Sink out) {
    using Attend = AttendOn<Core, OnGpu>;
    // A list has its prompts first. One loop for both kinds would keep the registers of both.
    int index = 0;
    const auto find_sinks = [&] { return Sinks::of(given, pieces[index], sinks); };
    if constexpr (Kind != Prompts::kNone)
      for (; index < pieces.size && pieces[index].is_prompt; ++index) {
        pages.next_run();
        queries.next_run();
        Attend::tokens(given, pieces[index], queries, pages, out, find_sinks);
      }
    for (; index < pieces.size; ++index) {
      const Args args = given.in_variant<Dim, Fp8>();
      const auto next_chunk = [&] { return reinterpret_cast<const bf16*>(queries.next().data); };
      pages.next_run();
      queries.next_run();
      const Attend attend(args, pieces[index], out);
      attend.token(next_chunk(), {}, pages, core.template scratch<bf16>(), find_sinks,
                   [&] { return Gates{next_chunk(), args.head_pitch()}; });
      core.sync();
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
