#include "ops/experts/experts.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <memory>

#include "ops/experts/handlers.h"
#include "ops/linear/operands.h"
#include "ops/rms_norm.h"

namespace vdcores {
namespace experts {
namespace {

/// What is decided before any row is routed.
class Arrangement {
 public:
  Arrangement(const Graph& graph, const std::string& name, const ExpertOperands& operands);

  int cores() const { return static_cast<int>(sms_.size()); }
  /// Of the blocks together, however the rows choose.
  int most_rows() const { return most_blocks_ * block_rows; }
  /// The tiles that a core has in a product under uniform routing.
  int usual_tiles(int product) const { return ceil_div(usual_blocks_ * common_.tiles[product], cores()); }
  /// The columns of the result that a core mixes.
  Span own_cols(int core) const;

  /// Calls `add(plan)` for each core, whose tasks stay with its table.
  template <class Add>
  void each_core(TaskList& tasks, Add add) const {
    for (int core = 0; core < cores(); ++core) {
      tasks.pin_to(sms_[core]);
      add(plans[core]);
    }
  }

  bool is_narrow = false;
  int block_rows = 0;
  std::vector<Plan> plans;

 private:
  int choose_block_rows(const Machine& machine, const Schedule& schedule, int rows) const;
  uint8_t lone_unit_tiles(int chosen, int tiles) const;
  void deal(int rows, int hidden, int spare, const std::vector<int>& idle);

  std::vector<int> sms_;
  Plan common_{};
  int most_blocks_ = 0, usual_blocks_ = 0, row_blocks_ = 0, col_blocks_ = 0;
};

Arrangement::Arrangement(const Graph& graph, const std::string& name, const ExpertOperands& operands) {
  constexpr int kPlainTiles = 32;  // in a unit without tensor cores
  const Machine& machine = graph.machine();
  const Schedule schedule = graph.schedule().of(name);
  sms_ = schedule.sms;
  const Span taking_part = operands.cores.size > 0 ? operands.cores : Span{0, machine.cores};
  for (int core = taking_part.begin; schedule.sms.empty() && core < taking_part.end(); ++core)
    sms_.push_back(core);

  const int rows = operands.x.rows, experts = operands.logits.cols, chosen = operands.chosen;
  is_narrow = leaves_rows_unsorted(machine, schedule, rows);
  common_.experts = static_cast<int16_t>(experts);
  common_.chosen = static_cast<uint8_t>(chosen);
  common_.cores = static_cast<int16_t>(cores());
  block_rows = choose_block_rows(machine, schedule, rows);
  common_.block_shift = static_cast<uint8_t>(std::countr_zero(static_cast<unsigned>(block_rows)));
  common_.unit_tiles = !machine.tensor_cores ? kPlainTiles
                       : rows == 1 && is_narrow
                           ? lone_unit_tiles(chosen, operands.gate_up.weight.rows / experts / kWeightGroup)
                           : kUnitTiles;
  common_.groups_blocks = machine.tensor_cores;
  common_.renormalizes = operands.renormalize;
  common_.logit_scale = operands.logit_scale;
  common_.is_summed =
      is_narrow && rows == 1 && machine.tensor_cores && schedule.sum_experts && (chosen == 4 || chosen == 8);

  const int choices = rows * chosen, distinct = lesser(experts, choices);
  most_blocks_ = is_narrow ? distinct : distinct + (choices - distinct) / block_rows;
  usual_blocks_ = greater(choices / block_rows,
                          static_cast<int>(std::lround(distinct_if_uniform(experts, chosen, rows))));
  for (const Product product : {kGateUp, kDown}) {
    const ExpertProduct& weights = product == kGateUp ? operands.gate_up : operands.down;
    const int tiles = weights.weight.rows / experts / kWeightGroup;
    const auto units =
        ceil_div<int64_t>(int64_t{most_blocks_} * ceil_div<int>(tiles, common_.unit_tiles), cores());
    require(tiles <= INT16_MAX && units <= INT16_MAX,
            "{}: {} rows of experts this large are too many for {} cores", name, rows, cores());
    common_.tiles[product] = static_cast<int16_t>(tiles);
    common_.units[product] = static_cast<int16_t>(units);
    // A tile's factors take eight times the room of its biases, and decoding's ring can least spare it.
    const bool has_factors = FormatInfo::of(weights.format).has_row_factor;
    common_.held_shift[product] = has_factors ? (is_narrow ? 2 : 3) : weights.bias ? 5 : 0;
  }
  deal(rows, operands.x.cols, schedule.sms.empty() ? operands.spare_cores : 0, operands.idle_cores);
}

// A second block costs an expert about as much as its first, so there is room for more than the average.
int Arrangement::choose_block_rows(const Machine& machine, const Schedule& schedule, int rows) const {
  const int average = ceil_div(rows * common_.chosen, int{common_.experts});
  const int wanted = schedule.expert_rows > 0 ? schedule.expert_rows
                                              : std::min({3 * average / 2, rows, widest_tile(machine)});
  return static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(is_narrow ? rows : greater(wanted, kSheafRows))));
}

// A unit takes as long with fewer tiles, so these are as few as need no further round.
uint8_t Arrangement::lone_unit_tiles(int chosen, int tiles) const {
  const auto rounds = [&](int unit_tiles) { return ceil_div(chosen * ceil_div(tiles, unit_tiles), cores()); };
  uint8_t fewest = kUnitTiles;
  while (fewest > 1 && rounds(fewest - 1) == rounds(kUnitTiles)) --fewest;
  return fewest;
}

void Arrangement::deal(int rows, int hidden, int spare, const std::vector<int>& idle) {
  constexpr int kFewestCols = 128;
  row_blocks_ = lesser(rows, cores());
  col_blocks_ = lesser(cores() / row_blocks_, ceil_div(hidden, kFewestCols));
  plans.assign(cores(), common_);
  for (int core = 0; core < cores(); ++core) {
    plans[core].core = static_cast<int16_t>(core);
    if (!common_.is_summed && core < row_blocks_ * col_blocks_)
      plans[core].own = Span{0, rows}.part(core % row_blocks_, row_blocks_);
    plans[core].fills_sources = core < row_blocks_;
    plans[core].rehearses = std::ranges::binary_search(idle, sms_[core]);
  }
  if (!common_.is_summed) return;
  // As `linear` is cut and placed, so that the residual stays on its core.
  const std::vector<Span> shares = narrow_shares(hidden, cores() - spare);
  for (size_t share = 0; share < shares.size(); ++share)
    plans[spare + share * (cores() - spare) / shares.size()].own = shares[share];
  for (Plan& plan : plans)
    plan.units[kDown] = static_cast<int16_t>(ceil_div(plan.own.size * plan.chosen, kUnitTiles));
}

Span Arrangement::own_cols(int core) const {
  return Span{0, common_.tiles[kDown]}.part(core / row_blocks_, col_blocks_).scaled(kWeightGroup);
}

constexpr int kWordBytes = sizeof(int32_t);
constexpr Gather kByLocalIndices{.indexed = true, .in_local_table = true};

Gather by_units(int list, size_t run_byte, bool indexed = false) {
  return {.list = list,
          .record_words = kWordsOf<Unit>,
          .run_word = static_cast<int>(run_byte / sizeof(int32_t)),
          .indexed = indexed,
          .whole_groups = true,
          .in_local_table = true};
}

/// The inputs of one task of a product.
struct ProductRanges {
  int list = 0;
  Span units;
  Range weights, x, bias, factors;
};

/// Adds the operators, whose lowerings each keep a copy of it.
class Lowering {
 public:
  Lowering(Graph& graph, const std::string& name, const ExpertOperands& operands)
      : in_(operands), at_(std::make_shared<Arrangement>(graph, name, operands)) {
    const int words = std::ranges::max(at_->plans, {}, &Plan::words).words();
    table_ = graph.result(name + ".route", at_->cores(), round_up(words, 4));
    if (in_.tally) new_tally_ = graph.updated(in_.tally);
  }

  Value add_to(Graph& graph, const std::string& name) {
    Value x = in_.x;
    const Span side_work{static_cast<int>(graph.nodes().size()) - in_.side_work, in_.side_work};
    if (in_.norm.gain) x = norm_apart(graph, name + ".norm");
    if (at_->is_narrow) {
      in_.x.rows == 1 ? route_lone_row(graph, name + ".route") : route_few_rows(graph, name + ".route");
    } else {
      x = gather(graph, name + ".gather", x, sort(graph, name));
    }
    const Value inner = multiply(graph, name + ".gate_up", kGateUp, x);
    if (at_->is_narrow) {
      // From the routing on, the weights are urgent and the inputs of these operators may be polled for.
      graph.postpone(side_work);
      graph.join_phase(graph.nodes().size() - side_work.size - 2);
    }
    if (at_->plans.front().is_summed)
      return in_.chosen == 4 ? sum<4>(graph, name, inner) : sum<8>(graph, name, inner);
    return mix(graph, name, multiply(graph, name + ".down", kDown, inner));
  }

 private:
  Range table_of(const Plan& plan) const { return table_.row_range({plan.core, 1}); }
  Range live_rows() const {
    return in_.live_rows >= 0 && in_.x.rows > 1 ? Range::table(in_.live_rows, 1) : Range{};
  }
  /// The last core keeps the tally, since it has the fewest units.
  Range tally_of(const Plan& plan, Value tally) const {
    return plan.core + 1 == plan.cores ? tally.row_range({in_.tally_row, 1}) : Range{};
  }

  // Every tile of a product would otherwise norm the rows again.
  Value norm_apart(Graph& graph, const std::string& name) const {
    const Value normed = rms_norm(graph, name, in_.x, in_.norm.gain, in_.norm.eps);
    graph.confine({static_cast<int>(graph.nodes().size()) - 1, 1}, in_.norm_cores);
    return normed;
  }

  void route_lone_row(Graph& graph, const std::string& name) const {
    graph.add<RouteLoneRow>(name, [*this](auto& tasks) {
      tasks.need_scratch((Choices::scratch_words(1, in_.chosen) + table_.cols) * kWordBytes);
      at_->each_core(tasks, [&](const Plan& plan) {
        tasks.add(plan, in_.logits.all(), in_.scales.all(), tally_of(plan, in_.tally), table_of(plan),
                  tally_of(plan, new_tally_));
      });
    });
  }

  void route_few_rows(Graph& graph, const std::string& name) const {
    // The rows of one group are polled for at once.
    const int group = in_.x.rows == at_->block_rows && graph.is_tuned() ? in_.x.rows : 1;
    graph.add<RouteFewRows>(name, [*this, group](auto& tasks) {
      tasks.need_scratch(RouteFewRows::scratch_words(in_.logits.cols, in_.x.rows, in_.chosen) * kWordBytes);
      at_->each_core(tasks, [&](const Plan& plan) {
        tasks.add(plan, in_.logits.all().in_groups(group), in_.scales.all(), live_rows(),
                  tally_of(plan, in_.tally), table_of(plan), tally_of(plan, new_tally_));
      });
    });
  }

  /// Returns the sources.
  Value sort(Graph& graph, const std::string& name) const {
    const Value sources = graph.result(name + ".sources", at_->cores(),
                                       ceil_div(at_->most_rows() / kSheafRows, at_->cores()) * kSheafRows);
    const int width = choice_words(in_.chosen);
    const Value experts = graph.result(name + ".chosen", 1, in_.x.rows * width),
                weights = graph.result(name + ".weights", 1, in_.x.rows * width);
    graph.add<ChooseExperts>(name + ".choose", [*this, width, experts, weights](auto& tasks) {
      const int rows = std::clamp(kChunkBytes / 2 / (in_.logits.cols * int{sizeof(float)}), 1, kRankedRows);
      tasks.need_scratch(Choices::scratch_words(rows, in_.chosen) * kWordBytes);
      at_->each_core(tasks, [&](const Plan& plan) {
        if (!plan.fills_sources) return;
        tasks.add({in_.chosen, {in_.renormalize, in_.logit_scale}},
                  in_.logits.row_range(plan.own).in_chunks(rows, in_.logits.cols), in_.scales.all(),
                  experts.col_range(plan.own.scaled(width)), weights.col_range(plan.own.scaled(width)));
      });
    });
    graph.add<SortChoices>(name + ".route", [*this, width, experts, weights, sources](auto& tasks) {
      tasks.need_scratch(SortedBlocks::scratch_words(in_.logits.cols) * kWordBytes);
      at_->each_core(tasks, [&](const Plan& plan) {
        const auto own = [&](Value all) {
          return plan.own.size > 0 ? all.col_range(plan.own.scaled(width)) : Range{};
        };
        tasks.add(plan, experts.all().in_chunks(1, lesser<int>(experts.cols, kChunkBytes / sizeof(int32_t))),
                  own(experts), own(weights), live_rows(), tally_of(plan, in_.tally), table_of(plan),
                  tally_of(plan, new_tally_), sources.all().covering(Coverage::kScattered));
      });
    });
    return sources;
  }

  Value gather(Graph& graph, const std::string& name, Value x, Value sources) const {
    const int sheaves = sources.cols / kSheafRows;
    const Value tables = graph.result(name + ".list", at_->cores(), round_up(ListSources::words(sheaves), 4)),
                blocks = graph.result(name, at_->most_rows(), x.cols);
    graph.add<ListSources>(name + ".list", [*this, sources, tables](auto& tasks) {
      at_->each_core(tasks, [&](const Plan& plan) {
        tasks.add({}, sources.row_range({plan.core, 1}), tables.row_range({plan.core, 1}));
      });
    });
    graph.add<GatherSheaves>(name, [*this, x, tables, blocks](auto& tasks) {
      const Range rows =
          x.row_range({0, lesser(x.rows, ceil_div(x.rows * in_.chosen, at_->cores()))})
              .in_chunks(kSheafRows, kChunkBytes / kSheafRows / sizeof(bf16))
              .gathered({.list = 0, .record_words = kWordsOf<Run>, .indexed = true, .in_local_table = true});
      at_->each_core(tasks, [&](const Plan& plan) {
        tasks.add({plan.core, plan.cores}, tables.row_range({plan.core, 1}), rows,
                  blocks.all().covering(Coverage::kSparse));
      });
    });
    return blocks;
  }

  /// Calls `add(plan, ranges)` for each task of a product, whose blocks have `Rows` rows.
  template <int Rows, class Add>
  void each_task(TaskList& tasks, Product product, Value x, Add add) const {
    const auto& [weight, bias, format] = product == kGateUp ? in_.gate_up : in_.down;
    const LinearOperands operands{.weight = weight, .options = {.format = format}};
    Range blocks;
    int chunk_rows = kWeightGroup, chunk_cols = kChunkCols;
    if constexpr (Rows <= kNarrowRows) {
      blocks = x.all().in_groups(x_group(tasks.machine(), Rows)).in_chunks(Rows, kChunkCols);
      chunk_rows *= formats::with_format(format, []<class Format>() { return kChunkTiles<Format>; });
    } else {
      blocks = wide_x_chunks(tasks.machine(), x.all(), Rows);
      chunk_rows = gpu::kWideTileRows, chunk_cols = wide_chunk_cols(format, Rows);
    }
    at_->each_core(tasks, [&](const Plan& plan) {
      for (int task = 0; task < plan.tasks(product); ++task) {
        ProductRanges ranges{plan.heads_at(product) + task * kWordsOf<ListHead>,
                             Span{task, 1}.scaled(plan.units_in_task(product)).clipped(plan.units[product])};
        const Span tiles = ranges.units.scaled(plan.tiles_in_unit(product));
        const bool is_summed = plan.sums(product);
        const int usual_tiles =
            tiles.overlap({0, is_summed ? plan.own.size * plan.chosen : at_->usual_tiles(product)});
        ranges.weights =
            operands.weights({0, usual_tiles * kWeightGroup}, {0, x.cols}, chunk_rows, chunk_cols)
                .gathered(by_units(ranges.list, offsetof(Unit, weights), is_summed));
        ranges.x = blocks.gathered(by_units(ranges.list, offsetof(Unit, x)));
        ranges.x.region.rows = {0, ceil_div(usual_tiles, plan.tiles_in_unit(product)) * Rows};
        ranges.x.is_reread = at_->block_rows > 1;

        const int numbers = plan.tiles_at(product) + tiles.begin;
        ranges.bias = bias.row_range({numbers, tiles.size}).gathered(kByLocalIndices);
        ranges.factors = operands.row_factors({0, tiles.size * kWeightGroup}).gathered(kByLocalIndices);
        ranges.factors.region.rows.begin = numbers;
        ranges.factors.gather->whole_groups = true;
        for (Range* terms : {&ranges.bias, &ranges.factors})
          if (terms->value < 0) *terms = {};
        add(plan, ranges);
      }
    });
  }

  Value multiply(Graph& graph, const std::string& name, Product product, Value x) const {
    const Value y =
        graph.result(name, at_->most_rows(), (product == kGateUp ? in_.down : in_.gate_up).weight.cols);
    // A lone row fills all its blocks, so they can be polled for.
    const Range results = y.all().covering(at_->block_rows == 1 ? Coverage::kScattered : Coverage::kSparse);
    with_variant<1, 2, 4, kNarrowRows, 16, 32, 64, 128, 256>(at_->block_rows, [&]<int Rows>() {
      const auto lower = [*this, product, x, results](auto& tasks) {
        tasks.need_scratch(sizeof(typename ProductFor<Rows>::Scratch));
        each_task<Rows>(tasks, product, x, [&](const Plan& plan, const ProductRanges& ranges) {
          tasks.add(args_of(tasks, plan, product, ranges), table_of(plan), ranges.weights, ranges.x, Range{},
                    ranges.bias, ranges.factors, results);
        });
      };
      graph.add<ProductFor<Rows>>(name, lower, variant_for<Rows>(product));
    });
    return y;
  }

  template <int Chosen>
  Value sum(Graph& graph, const std::string& name, Value inner) const {
    const Value y = graph.result(name, 1, in_.x.cols);
    const auto lower = [*this, inner, y](auto& tasks) {
      tasks.need_scratch(sizeof(NarrowExperts<1>::Scratch));
      each_task<Chosen>(tasks, kDown, inner, [&](const Plan& plan, const ProductRanges& ranges) {
        const Span tiles = ranges.units.scaled(kUnitTiles / Chosen).clipped(plan.own.size),
                   cols = Span{plan.own.begin + tiles.begin, tiles.size}.scaled(kWeightGroup);
        tasks.add(args_of(tasks, plan, kDown, ranges), table_of(plan), ranges.weights, ranges.x,
                  in_.add.col_range(cols), ranges.bias, ranges.factors, y.col_range(cols));
      });
    };
    graph.add<NarrowExperts<1>>(name, lower, variant_for<1>(kDown));
    return y;
  }

  WeightFormat format_of(Product product) const {
    return (product == kGateUp ? in_.gate_up : in_.down).format;
  }

  template <int Rows>
  std::string variant_for(Product product) const {
    return formats::with_format(format_of(product),
                                []<class Format>() { return handler_name<ProductFor<Rows, Format>>(); });
  }

  ProductArgs args_of(const TaskList& tasks, const Plan& plan, Product product,
                      const ProductRanges& ranges) const {
    return {.gate = in_.gate,
            .list = ranges.list,
            .weights_at = plan.weights_at(),
            .format = format_of(product),
            .unit_tiles = static_cast<uint8_t>(plan.tiles_in_unit(product)),
            .summed = plan.sums(product) ? plan.chosen : uint8_t{0},
            .is_gated = product == kGateUp,
            .is_deterministic = tasks.schedule().deterministic};
  }

  Value mix(Graph& graph, const std::string& name, Value results) const {
    const Value y = graph.result(name, in_.x.rows, in_.x.cols);
    graph.add<MixExperts>(name, [*this, results, y](auto& tasks) {
      const int chunk_bytes = at_->is_narrow ? kChunkBytes / 4 : kChunkBytes;
      const int width = chunk_bytes / greater(in_.chosen * int{sizeof(bf16)}, int{sizeof(float)}) /
                        kWeightGroup * kWeightGroup;
      at_->each_core(tasks, [&](const Plan& plan) {
        if (plan.own.size == 0) return;
        const Span all_cols = at_->own_cols(plan.core);
        for (int col = all_cols.begin; col < all_cols.end(); col += width) {
          const Span cols = Span{col, width}.clipped(all_cols.end());
          // A second stream would be on the bulk flow, where the next weights would wait behind it.
          const Range addend = in_.add.at(plan.own, cols);
          const bool is_held = plan.own.size == 1;
          tasks.add({in_.chosen, plan.weights_at()}, table_of(plan),
                    results.at({Plan::kPlaces, plan.own_choices()}, cols)
                        .in_chunks(in_.chosen, cols.size)
                        .gathered(kByLocalIndices),
                    is_held ? Range{} : addend.in_chunks(1, cols.size), is_held ? addend : Range{},
                    y.at(plan.own, cols));
        }
      });
    });
    return y;
  }

  template <int Rows, class Format = formats::Bf16>
  using ProductFor =
      std::conditional_t<Rows <= kNarrowRows, NarrowExperts<Rows, Format>, WideExperts<Rows, Format>>;

  ExpertOperands in_;
  std::shared_ptr<const Arrangement> at_;
  Value table_;  // a row for each core
  Value new_tally_;
};

}  // namespace
}  // namespace experts

Value mix_of_experts(Graph& graph, const std::string& name, const ExpertOperands& operands) {
  return experts::Lowering(graph, name, operands).add_to(graph, name);
}

// Without tensor cores, a row that has not chosen an expert is not free.
bool leaves_rows_unsorted(const Machine& machine, const Schedule& schedule, int rows) {
  return !schedule.deterministic &&
         rows <= lesser(narrow_rows(machine, schedule), machine.tensor_cores ? kNarrowRows : 1);
}

double distinct_if_uniform(int experts, int chosen, int rows) {
  return experts * (1 - std::pow(1 - static_cast<double>(chosen) / experts, rows));
}

}  // namespace vdcores
