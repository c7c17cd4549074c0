#include "ops/attention/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>

#include "ops/attention/handlers.h"
#include "ops/linear/linear.h"

namespace vdcores {
namespace {

template <class Record>
Gather listed(int list, size_t run_offset) {
  return {.list = list,
          .record_words = kWordsOf<Record>,
          .run_word = static_cast<int>(run_offset / sizeof(int32_t))};
}

/// Calls `add(rows, kv_heads)` for tasks of `task_rows`, which share out the heads too if cores would be
/// idle.
template <class Add>
void each_block_of_heads(const TaskList& tasks, int rows, int task_rows, int kv_heads, Add add) {
  const int blocks = std::clamp(tasks.cores() / ceil_div(rows, task_rows), 1, kv_heads);
  for (int row = 0; row < rows; row += task_rows)
    for (int block = 0; block < blocks; ++block)
      add(Span{row, task_rows}.clipped(rows), Span{0, kv_heads}.part(block, blocks));
}

/// Adds attention's operators to a graph.
class AttentionBuilder {
 public:
  AttentionBuilder(Graph& graph, const std::string& name, const AttentionPlan& plan,
                   const AttentionOperands& operands)
      : graph_(graph),
        name_(name),
        plan_(plan),
        shape_(plan.shape()),
        operands_(operands),
        args_(shape_.args()) {
    args_.score_scale =
        operands.score_scale > 0 ? operands.score_scale : 1 / std::sqrt(static_cast<float>(shape_.dim));
    args_.rope_scale = operands.rope_scale;
    args_.eps = operands.eps;
    args_.split = plan.splits();
    args_.norms_values = operands.norms_values;
  }

  Value build(Value qkv) {
    const Value mixed = graph_.result(name_, qkv.rows, shape_.heads * shape_.dim);
    const Value partials = plan_.splits() ? graph_.result(name_ + ".partials", plan_.partial_rows(),
                                                          args_.group * args_.partial_pitch())
                                          : Value{};
    const Range out = plan_.splits() ? partials.all().covering(Coverage::kSparse)
                                     : mixed.all().covering(plan_.fills_all_rows() ? Coverage::kScattered
                                                                                   : Coverage::kSparse);
    args_.fp8 ? add_pieces<true>(qkv, out) : add_pieces<false>(qkv, out);
    if (plan_.is_fused()) place_beside_product(qkv);
    if (plan_.splits()) add_merge(partials, mixed);
    return mixed;
  }

 private:
  // Cores that have no part in the product before attention prepare for it, and load KV, while that runs.
  // That gained 4.5% on Llama-3.2-1B (H200). They lie together, because neighbouring SMs are quicker with the
  // same tasks: by 1% at batch 8, and 3% with adapters.
  void place_beside_product(Value qkv) {
    const std::vector<Node>& nodes = graph_.nodes();
    const int cores = graph_.machine().cores, shares = plan_.shares();
    const int attention = static_cast<int>(nodes.size()) - 1, product = attention - 1;
    if (product < 0 || shares >= cores) return;
    // The rest must still be able to pull the whole bandwidth.
    if (shares <= cores / 4 && nodes[product].phase == product) {
      graph_.confine({attention, 1}, {0, shares});
      graph_.confine({product, 1}, {shares, cores - shares});
      return;
    }
    graph_.confine({attention, 1}, {cores - shares, shares});
    if (nodes[product].name != graph_.name_of(qkv)) return;
    // A short product gives up the cores that it can without lengthening its busiest.
    const int tiles = ceil_div(qkv.cols, kWeightGroup), allowed = nodes[product].cores.size;
    const int most_tiles = ceil_div(tiles, allowed > 0 ? allowed : cores);
    for (int node = nodes[product].phase; node <= product && most_tiles <= 2; ++node)
      if (nodes[node].cores.begin == 0) graph_.confine({node, 1}, {0, ceil_div(tiles, most_tiles)});
  }

  static Range pages_of(Value cache, int list, const AttentionArgs& args, int positions) {
    Gather gather = listed<Piece>(list, offsetof(Piece, pages));
    gather.indexed = gather.whole_groups = true;
    return cache.col_range({0, args.cached_cols()})
        .in_groups(kPageRows)
        .in_chunks(positions, halves_pages(args.dim, args.fp8) ? args.dim : args.cached_cols())
        .gathered(gather);
  }

  static Range queries_of(Value value, int list, int cols, int chunk_rows, int chunk_cols) {
    return value.col_range({0, cols})
        .in_chunks(chunk_rows, chunk_cols)
        .gathered(listed<Piece>(list, offsetof(Piece, queries)));
  }

  /// Whether `HeadRotator` can prepare the heads.
  bool has_plain_heads() const {
    return !is_large_head(args_.dim) && 2 * operands_.frequencies.cols == args_.dim && !args_.key_is_value &&
           !args_.borrows_cache && !args_.norms_values;
  }

  /// Calls `add<Dim>()` for the variant that is made for these heads, or else for `kAnyHeads`.
  template <int... Dim, class Add>
  void with_variant_of(Add add) const {
    const int wanted = args_.group <= 8 || is_large_head(args_.dim) ? args_.dim : kAnyHeads;
    if (!((wanted == Dim && (add.template operator()<Dim>(), true)) || ...))
      add.template operator()<kAnyHeads>();
  }

  /// What a decoding task takes of `qkv`. Large heads come in chunks that different warps poll at once.
  static Range slices_of(Value qkv, int list, const AttentionArgs& args) {
    constexpr int kMostPolledCols = 2048;
    const int cols = args.slice_cols();
    return queries_of(qkv, list, cols, 1, is_large_head(args.dim) ? lesser(cols, kMostPolledCols) : cols);
  }

  /// What a task that verifies drafts takes of `qkv`, in a chunk for each of the warps that poll.
  static Range slices_in_groups(Value qkv, int list, const AttentionArgs& args, int rows) {
    constexpr int kPollingWarps = 3, kMostPolledBytes = 8192;
    const int heads = lesser(ceil_div(args.group + 2, kPollingWarps),
                             kMostPolledBytes / (rows * args.dim * int{sizeof(bf16)}));
    Range slices = queries_of(qkv, list, args.slice_cols(), rows, heads * args.dim).in_groups(rows);
    slices.gather->whole_groups = true;
    return slices;
  }

  /// Above heads of 64, long blocks are 32 KB, as the slots are that take activations to the widest products.
  /// They change the order of large heads' sums.
  bool takes_long_blocks() const {
    const Machine& machine = graph_.machine();
    return !(plan_.is_ordered() && is_large_head(args_.dim)) && machine.architecture == 90 &&
           (args_.dim == 64 || (plan_.rows() >= kWidestTile && machine.shared_bytes >= kRoomySharedBytes));
  }

  /// Whether cores get several pieces, and so may take them in turns. Other cards lack the registers.
  bool has_many_pieces() const {
    return plan_.rows() * shape_.kv_heads > plan_.shares() && graph_.machine().architecture == 90;
  }

  template <bool Fp8>
  void add_pieces(Value qkv, const Range& out) {
    const Value queries = plan_.is_fused() ? qkv
                                           : graph_.result(name_ + ".queries", qkv.rows,
                                                           shape_.kv_heads * args_.prepared_cols());
    const Value appended = args_.borrows_cache  ? Value{}
                           : operands_.appended ? operands_.appended
                                                : graph_.updated(operands_.cache);
    if (!plan_.is_fused()) {
      has_plain_heads() ? add_append<RotateAndAppend<Fp8>>(qkv, queries, appended)
                        : add_preparation(qkv, queries, appended);
      return with_variant_of<64, 128, 256, 512>([&]<int Dim>() {
        if (!plan_.has_prompts()) return add_causal<Dim, Fp8, Prompts::kNone>(queries, appended, out);
        if constexpr (!Fp8 && Dim != kAnyHeads && Dim != 512)
          if (takes_long_blocks())
            return add_causal<Dim, Fp8, Prompts::kInLongBlocks>(queries, appended, out);
        add_causal<Dim, Fp8, Prompts::kInShortBlocks>(queries, appended, out);
      });
    }
    if (operands_.sinks || !has_plain_heads())
      return with_variant_of<64, 256, 512>(
          [&]<int Dim>() { add_decode<Dim, Fp8, GeneralHeads>(qkv, appended, out); });
    with_variant_of<64, 128>([&]<int Dim>() {
      if constexpr (!Fp8 && Dim != kAnyHeads)
        if (plan_.is_decode())
          return plan_.is_ordered() ? add_plain_decode<Dim, true>(qkv, appended, out)
                                    : add_plain_decode<Dim, false>(qkv, appended, out);
      plan_.is_decode() ? add_decode<Dim, Fp8, PlainHeads<false>>(qkv, appended, out)
                        : add_decode<Dim, Fp8, PlainHeads<true>>(qkv, appended, out);
    });
  }

  template <int Dim, bool InOrder>
  void add_plain_decode(Value qkv, Value appended, const Range& out) {
    has_many_pieces() ? add_decode<Dim, false, PlainHeads<false>, true, InOrder>(qkv, appended, out)
                      : add_decode<Dim, false, PlainHeads<false>, false, InOrder>(qkv, appended, out);
  }

  template <int Dim, bool Fp8, class Heads, bool InTurns = false, bool InOrder = false>
  void add_decode(Value qkv, Value appended, const Range& out) {
    using Handler = DecodeAttention<Dim, Fp8, Heads, InTurns, InOrder>;
    graph_.add<Handler>(name_, [=, args = args_, plan = plan_, in = operands_](Tasks<Handler>& tasks) {
      const int earlier = Heads::kHasDrafts ? lesser(plan.rows(), kMostFreshRows) - 1 : 0;
      tasks.need_scratch((InTurns ? 2 : 1) * Handler::scratch_elements(args, earlier) * int{sizeof(bf16)});
      for (int share = 0; share < plan.shares(); ++share) {
        const int list = plan.piece_list(share);
        const Range slices = Heads::kHasDrafts ? slices_in_groups(qkv, list, args, plan.row_group())
                                               : slices_of(qkv, list, args);
        tasks.add(args, Range::table(list), pages_of(in.cache, list, args, Handler::OnGpu::kChunkPositions),
                  slices, in.frequencies.all(), in.q_gain.all(), (in.sinks ? in.sinks : in.k_gain).all(), out,
                  appended.all().covering(Coverage::kSparse));
      }
    });
  }

  template <int Dim, bool Fp8, Prompts Kind>
  void add_causal(Value queries, Value appended, const Range& out) {
    using Handler = CausalAttention<Dim, Fp8, Kind>;
    using Attend = typename Handler::OnGpu;
    const int chunk_tokens = Kind == Prompts::kNone ? 1
                             : is_large_head(Dim) && !Handler::kLong
                                 ? greater(1, gpu::kLargeRows / args_.group)
                                 : Attend::kChunkTiles * args_.tile_tokens();
    const Flow flow = Handler::kLong && Dim > 64 ? Flow::kSmall : Flow::kBulk;
    graph_.add<Handler>(name_, [=, args = args_, plan = plan_, in = operands_](Tasks<Handler>& tasks) {
      tasks.need_scratch(2 * Attend::spare_elements(args));
      for (int share = 0; share < plan.shares(); ++share) {
        const int list = plan.piece_list(share);
        tasks.add(
            args, Range::table(list),
            pages_of(appended ? appended : in.cache, list, args, Attend::kChunkPositions).on(flow),
            queries_of(queries, list, args.prepared_cols(), chunk_tokens, args.group * args.head_pitch()),
            in.sinks.all(), out);
      }
    });
  }

  void add_preparation(Value qkv, Value queries, Value cache) {
    graph_.add<PrepareHeads>(name_, [=, args = args_, plan = plan_,
                                     in = operands_](Tasks<PrepareHeads>& tasks) {
      constexpr int kMostRows = 8, kMostTurnBytes = 8192;
      const int kv_heads = plan.shape().kv_heads, slice = args.slice_cols();
      const int turn_bytes = in.frequencies.cols * int{sizeof(Rotation)};
      const int task_rows =
          std::min({ceil_div(qkv.rows * kv_heads, tasks.cores()), kMostRows, kMostTurnBytes / turn_bytes});
      const int chunk_rows = std::clamp(kChunkBytes / (2 * slice), 1, task_rows);
      tasks.need_scratch(task_rows * turn_bytes);
      each_block_of_heads(tasks, qkv.rows, task_rows, kv_heads, [&](Span rows, Span heads) {
        tasks.add(args, Range::table(plan.row_place(rows.begin), rows.size),
                  qkv.at(rows, heads.scaled(slice)).in_chunks(chunk_rows, slice), in.frequencies.all(),
                  in.q_gain.all(), in.k_gain.all(),
                  queries.at(rows, heads.scaled(args.prepared_cols())).covering(Coverage::kSparse),
                  cache.col_range(heads.scaled(args.cached_cols())).covering(Coverage::kSparse));
      });
    });
  }

  template <class Handler>
  void add_append(Value qkv, Value queries, Value cache) {
    const bool is_grouped = graph_.is_tuned() && graph_.machine().tensor_cores;
    graph_.add<Handler>(name_, [=, args = args_, plan = plan_, in = operands_](Tasks<Handler>& tasks) {
      const int kv_heads = plan.shape().kv_heads, slice = (args.group + 2) * args.dim;
      const int most_rows = lesser(Handler::kRows, kChunkBytes / (2 * slice));
      const int fair_rows = std::clamp(ceil_div(qkv.rows * kv_heads, tasks.cores()), 1, most_rows);
      const auto chunk_rows = static_cast<int>(std::bit_floor(static_cast<unsigned>(fair_rows)));
      tasks.need_scratch(sizeof(typename Handler::Scratch));
      each_block_of_heads(tasks, qkv.rows, chunk_rows, kv_heads, [&](Span rows, Span heads) {
        tasks.add(args, Range::table(plan.row_place(rows.begin), rows.size),
                  qkv.at(rows, heads.scaled(slice))
                      .in_groups(is_grouped ? chunk_rows : 1)
                      .in_chunks(chunk_rows, slice),
                  in.frequencies.all(), in.q_gain.all(), in.k_gain.all(),
                  queries.at(rows, heads.scaled(args.group * args.head_pitch())).covering(Coverage::kSparse),
                  cache.col_range(heads.scaled(args.cached_cols())).covering(Coverage::kSparse));
      });
    });
  }

  void add_merge(Value partials, Value mixed) {
    graph_.add<MergeAttention>(name_, [=, args = args_, plan = plan_](Tasks<MergeAttention>& tasks) {
      constexpr int kSmallChunkBytes = 4096, kMostCols = kLargestGroup * kLargestSmallHead;
      const int kv_heads = plan.shape().kv_heads;
      // Few rows have many partial results each, so their heads are merged on different cores.
      const int head_blocks = std::clamp(tasks.cores() / (plan.merge_blocks() * kv_heads),
                                         ceil_div(args.group * args.dim, kMostCols), args.group);
      tasks.need_scratch(ceil_div(args.group, head_blocks) * args.dim / 2 *
                         int{sizeof(MergeAttention::Running)});
      for (int block = 0; block < plan.merge_blocks(); ++block)
        for (int kv_head = 0; kv_head < kv_heads; ++kv_head)
          for (int part = 0; part < head_blocks; ++part) {
            const int list = plan.merge_list(block, kv_head);
            const Span heads = Span{0, args.group}.part(part, head_blocks),
                       cols = heads.scaled(args.partial_pitch());
            const Range gathered =
                partials.col_range(cols).gathered(listed<Merge>(list, offsetof(Merge, partials)));
            const Range to = mixed.at(plan.merge_rows(block),
                                      Span{kv_head * args.group + heads.begin, heads.size}.scaled(args.dim));
            tasks.add(args, Range::table(list),
                      gathered.in_chunks(greater(1, kSmallChunkBytes / (4 * cols.size)), cols.size),
                      to.covering(plan.fills_all_rows() ? Coverage::kAll : Coverage::kSparse));
          }
    });
  }

  Graph& graph_;
  const std::string& name_;
  const AttentionPlan& plan_;
  const AttentionShape& shape_;
  const AttentionOperands& operands_;
  AttentionArgs args_;
};

}  // namespace

Value attention(Graph& graph, const std::string& name, Value qkv, const AttentionPlan& plan,
                const AttentionOperands& operands) {
  const AttentionShape& shape = plan.shape();
  const auto check_cols = [&](Value value, int cols) {
    require(value.cols == cols, "{}: '{}' has {} columns, and should have {}", name,
            value ? graph.name_of(value) : "", value.cols, cols);
  };
  require(qkv.rows == plan.rows(), "{}: '{}' has {} rows, but the plan has {}", name, graph.name_of(qkv),
          qkv.rows, plan.rows());
  check_cols(qkv, shape.kv_heads * shape.args().slice_cols());
  check_cols(operands.cache, shape.kv_heads * shape.cached_cols());
  if (!can_rotate(operands.frequencies.cols, shape.dim)) check_cols(operands.frequencies, shape.dim / 2);
  if (operands.q_gain || operands.k_gain) {
    check_cols(operands.q_gain, shape.dim);
    if (!shape.borrows_cache) check_cols(operands.k_gain, shape.dim);
    require(!operands.sinks, "{}: takes sinks or the heads' gains, but not both", name);
  }
  if (operands.sinks) check_cols(operands.sinks, shape.heads);
  return AttentionBuilder(graph, name, plan, operands).build(qkv);
}

}  // namespace vdcores
