#include "ops/linear/narrow.h"

#include <algorithm>
#include <bit>

#include "ops/linear/narrow_tasks.h"

namespace vdcores {
namespace {

template <int Rows, Narrow Kind>
using Linear = NarrowLinear<Rows, formats::Bf16, false, Kind>;

/// The columns of x that different cores take.
using Parts = std::vector<Span>;

bool has_deep_ring(const Machine& machine, const Schedule& schedule) {
  return machine.shared_bytes >= kRoomySharedBytes &&
         (schedule.bulk_slots == 0 || schedule.bulk_slots >= gpu::kNarrowTiles);
}

int tiles_on_a_core(int weight_rows, int cores) { return ceil_div(weight_rows, cores * kWeightGroup); }

/// The columns in a chunk of a task's weights, which then has the bulk slots that they need.
int chunk_cols_of(TaskList& tasks, int weight_rows, int chunk_tiles, const Range& x, WeightFormat format) {
  const int most = gpu::most_narrow_steps(FormatInfo::of(format).words) / chunk_tiles;
  // As many steps as leave a chunk for each pair of warps.
  const int all =
      ceil_div(weight_rows, chunk_tiles * kWeightGroup) * ceil_div(x.region.cols.size, gpu::kNarrowChunkCols);
  auto steps =
      static_cast<int>(std::bit_floor(static_cast<unsigned>(std::clamp(all / gpu::kNarrowTiles, 1, most))));
  // Teams whose chunks are longer than those of x go through x together, so each needs a slot.
  const int x_steps = x.chunk_cols / gpu::kNarrowChunkCols;
  while (!has_deep_ring(tasks.machine(), tasks.schedule()) && x_steps % steps != 0) steps /= 2;
  if (x_steps % steps != 0) tasks.need_bulk_slots(gpu::kNarrowTiles);
  return steps * gpu::kNarrowChunkCols;
}

/// How the tasks of a product are cut.
struct Cut {
  int tiles = 0;  // the most in a task
  int scratch_bytes = 0;
  int chunk_tiles = 1;
  int ordered_cols = 0;
};

template <int Rows, Narrow Kind>
Cut cut_of(TaskList& tasks, const LinearOperands& operands, const Parts& parts) {
  constexpr int kMostTiles = Linear<Rows, Kind>::kMostTiles;
  if constexpr (Kind == Narrow::kPlain) {
    return {narrow_task_tiles(tasks), sizeof(gpu::NarrowScratch<Rows>)};
  } else if constexpr (Kind == Narrow::kStacked) {
    tasks.need_bulk_slots(2);
    return {kMostTiles, sizeof(gpu::NarrowScratch<Rows, 2>),
            gpu::narrow_chunk_tiles(FormatInfo::of(operands.options.format).words, 2)};
  } else {
    const int k = operands.x.cols, weight_rows = operands.weight.rows;
    const int part_cols = ordered_part_cols(tasks.machine(), tasks.schedule(), k, weight_rows);
    const int own_parts = ceil_div(parts.front().size, part_cols);
    const int cores = greater(1, tasks.cores() / static_cast<int>(parts.size()));
    const int tiles =
        std::min({kMostTiles, gpu::kMostChains / own_parts, tiles_on_a_core(weight_rows, cores)});
    return {tiles, gpu::OrderedProduct<Rows>::scratch_bytes(tiles, own_parts, k), 1, part_cols};
  }
}

/// With several `parts` of k, y has the rows of each in turn.
template <int Rows, Narrow Kind>
void lower(Tasks<Linear<Rows, Kind>>& tasks, const LinearOperands& operands, const Parts& parts) {
  const auto& [x, weight, y, options] = operands;
  const Cut cut = cut_of<Rows, Kind>(tasks, operands, parts);
  tasks.need_scratch(cut.scratch_bytes);
  // A wide product rounds whatever it leaves to its second operator.
  const bool is_finished_apart =
      cut.ordered_cols < x.cols || options.bias || options.add || weight.rows % 2 != 0;
  const NarrowArgs args{.eps = options.norm.eps,
                        .inverse_cols = 1.0F / static_cast<float>(x.cols),
                        .gate = options.gate,
                        .format = options.format,
                        .gelu = options.gelu,
                        .rounds = options.rounds_parts && is_finished_apart,
                        .part_cols = cut.ordered_cols};
  const auto add = [&](Span rows, const Range& x_part, int part) {
    const int chunk_cols = Kind == Narrow::kOrdered ? kOrderedCols
                                                    : chunk_cols_of(tasks, rows.size, cut.chunk_tiles, x_part,
                                                                    operands.options.format);
    const Range weights =
        operands.weights(rows, x_part.region.cols, cut.chunk_tiles * kWeightGroup, chunk_cols);
    const Span cols = operands.y_cols(rows);
    tasks.add(args, weights.on(Flow::kBulk), x_part.on(Flow::kSmall), operands.options.norm.gain.all(),
              operands.options.bias.col_range(rows), operands.options.add.col_range(cols),
              operands.row_factors(rows), operands.y.at({part * operands.x.rows, operands.x.rows}, cols));
  };
  each_narrow_task(tasks, weight.rows, narrow_x_chunks(tasks, x, Rows), cut.tiles, parts, add);
}

template <int Rows, Narrow Kind>
void add_variant(Graph& graph, const std::string& name, const LinearOperands& operands, const Parts& parts) {
  const std::string variant = formats::with_format(operands.options.format, [&]<class Format>() {
    return operands.options.gelu ? handler_name<NarrowLinear<Rows, Format, true, Kind>>()
                                 : handler_name<NarrowLinear<Rows, Format, false, Kind>>();
  });
  graph.add<Linear<Rows, Kind>>(
      name, [=](auto& tasks) { lower<Rows, Kind>(tasks, operands, parts); }, variant);
}

// From eight rows on, a product of few bits is bound by its instructions and by x. Stacks halve those for x,
// and the tasks. Four bits gain even where that saves no task, and bf16 gains nothing.
bool is_worth_stacking(const Machine& machine, const Schedule& schedule, const LinearOperands& operands,
                       int parts) {
  const FormatInfo format = FormatInfo::of(operands.options.format);
  if (format.is_plain() || machine.architecture != 90 || !has_deep_ring(machine, schedule)) return false;
  if (schedule.tile > 0) return schedule.tile > gpu::kNarrowTiles * kWeightGroup;
  const int tiles = tiles_on_a_core(operands.weight.rows, greater(1, schedule.cores_on(machine) / parts));
  return tiles > (format.words == 1 && operands.x.rows <= kNarrowRows ? 1 : gpu::kNarrowTiles);
}

template <int Rows>
void add_product(Graph& graph, const std::string& name, const LinearOperands& operands, const Parts& parts) {
  const Schedule schedule = graph.schedule().of(name);
  if (schedule.deterministic) return add_variant<Rows, Narrow::kOrdered>(graph, name, operands, parts);
  if constexpr (Rows >= kNarrowRows)
    if (is_worth_stacking(graph.machine(), schedule, operands, static_cast<int>(parts.size())))
      return add_variant<Rows, Narrow::kStacked>(graph, name, operands, parts);
  add_variant<Rows, Narrow::kPlain>(graph, name, operands, parts);
}

// For a lone tile, a core reads nearly as much of x as of the weights. If that is too much to poll, it is
// quicker to take four tiles and a quarter of k, although the sums then make one more hop.
bool is_worth_cutting(const Machine& machine, const Schedule& schedule, const LinearOperands& operands) {
  constexpr int kLongestBytes = 64 << 10;
  const auto& [x, weight, y, options] = operands;
  if (!machine.tensor_cores || schedule.split == Split::kRows || options.keeps_k_whole || options.norm.gain ||
      options.bias || options.gate || weight.rows % kWeightGroup != 0)
    return false;
  // Alone, `k_splits` only says how a product is cut, and not whether.
  if (schedule.narrow_rows > 0 && schedule.k_splits > 0) return true;
  return tiles_on_a_core(weight.rows, schedule.cores_on(machine)) == 1 && x.rows * x.cols * 2 > kLongestBytes;
}

/// Their number is a power of two, since their sums are one group of rows.
Parts parts_of_k(const Machine& machine, const Schedule& schedule, const LinearOperands& operands) {
  constexpr int kMostParts = 8;
  const int k = operands.x.cols, cores = schedule.cores_on(machine);
  Parts parts;
  if (schedule.deterministic) {
    const int part_cols = ordered_part_cols(machine, schedule, k, operands.weight.rows);
    for (int first = 0; first < k; first += part_cols) parts.push_back(Span{first, part_cols}.clipped(k));
    return std::has_single_bit(parts.size()) && std::ssize(parts) <= cores ? parts : Parts{{0, k}};
  }
  const Span steps{0, ceil_div(k, gpu::kNarrowChunkCols)};
  const int wanted = schedule.k_splits > 0 ? schedule.k_splits : gpu::kNarrowTiles;
  parts.resize(std::bit_floor(static_cast<unsigned>(std::min({wanted, kMostParts, cores, steps.size}))));
  for (int part = 0, count = static_cast<int>(parts.size()); part < count; ++part)
    parts[part] = steps.part(part, count).scaled(gpu::kNarrowChunkCols).clipped(k);
  return parts;
}

template <int Rows>
void add_in_parts(Graph& graph, const std::string& name, const LinearOperands& operands, const Parts& parts) {
  const Value sums = graph.result(name + ".parts", static_cast<int>(parts.size()) * Rows, operands.y.cols);
  const LinearOptions options{.rounds_parts = operands.options.rounds_parts,
                              .format = operands.options.format};
  add_product<Rows>(graph, name, {operands.x, operands.weight, sums, options}, parts);
  // The cores are those of the whole product, so a residual stays where it is.
  graph.add<SumParts<Rows>>(name, [=](Tasks<SumParts<Rows>>& tasks) {
    for (int share = 0; const Span mine : narrow_shares(sums.cols, tasks.cores())) {
      tasks.begin_share(share++);
      for (int first = mine.begin; first < mine.end(); first += gpu::kNarrowTiles) {
        const Span cols = Span{first, gpu::kNarrowTiles}.clipped(mine.end()).scaled(kWeightGroup);
        tasks.add({}, sums.col_range(cols).in_groups(sums.rows).of_few_tokens(),
                  operands.options.add.col_range(cols), operands.y.col_range(cols));
      }
    }
  });
}

}  // namespace

Range narrow_x_chunks(const TaskList& tasks, Value x, int rows) {
  const int stated = tasks.schedule().small_chunk_bytes, bytes = stated > 0  ? stated
                                                                 : rows <= 2 ? 4096
                                                                             : 8192;
  return x.all()
      .in_groups(x_group(tasks.machine(), rows))
      .in_chunks(rows, round_up(ceil_div(bytes, rows * 2), gpu::kNarrowChunkCols));
}

int narrow_task_tiles(const TaskList& tasks) {
  constexpr int kMostPlainTiles = 32;  // in a task without tensor cores, which norms x anew
  const int most = tasks.machine().tensor_cores ? gpu::kNarrowTiles : kMostPlainTiles;
  const int stated = ceil_div(tasks.schedule().tile, kWeightGroup);
  return stated > 0 ? lesser(stated, most) : most;
}

std::vector<Span> narrow_shares(int weight_rows, int cores) {
  const int tiles = ceil_div(weight_rows, kWeightGroup), count = lesser(tiles, cores);
  std::vector<Span> shares(count);
  for (int share = 0, first = 0; share < count; first = shares[share++].end())
    shares[share] = {first, (tiles + share) / count};
  return shares;
}

void add_narrow_linear(Graph& graph, const std::string& name, const LinearOperands& operands) {
  const Schedule schedule = graph.schedule().of(name);
  with_variant<1, 2, 4, kNarrowRows, kMostNarrowRows>(operands.x.rows, [&]<int Rows>() {
    if constexpr (Rows >= kNarrowRows)
      if (operands.x.rows == Rows && is_worth_cutting(graph.machine(), schedule, operands))
        if (const Parts parts = parts_of_k(graph.machine(), schedule, operands); parts.size() > 1)
          return add_in_parts<Rows>(graph, name, operands, parts);
    add_product<Rows>(graph, name, operands, {{0, operands.x.cols}});
  });
}

}  // namespace vdcores
