#include "support/random_graph.h"

#include <algorithm>

#include "ops/gather_rows.h"
#include "ops/linear/linear.h"
#include "support/rig.h"
#include "support/small_graphs.h"

namespace vdcores::testing {
namespace {

constexpr int kMostOperators = 10;

template <class T>
T one_of(std::mt19937_64& random, std::initializer_list<T> choices) {
  return choices.begin()[random() % choices.size()];
}

Cut any_cut(std::mt19937_64& random) {
  return {one_of(random, {1, 2, 3, 5, 40}), one_of(random, {1, 1, 2, 3, 7}), one_of(random, {1, 2, 5}),
          one_of(random, {8, 24, 64})};
}

std::vector<float> in_bf16(std::vector<float> values) {
  for (float& value : values) value = bf16(value);
  return values;
}

std::string name_of_operator(int index) { return fmt::format("op.{}", index); }

}  // namespace

Machine random_machine(uint64_t seed) {
  constexpr std::array kCards = {"rtx-pro-6000", "h100", "rtx-3070", "a100", "b200"};
  constexpr int kSeedsPerWholeCard = 16;
  Machine machine = Machine::named(kCards[seed % kCards.size()]);
  if (seed % kSeedsPerWholeCard != 0) machine.cores = 1 + static_cast<int>(std::mt19937_64(seed)() % 7);
  return machine;
}

Schedule random_schedule(uint64_t seed, const Machine& machine) {
  std::mt19937_64 random(~seed);
  const auto sometimes = [&](std::initializer_list<std::string> options) {
    std::string chosen;
    for (const std::string& option : options) chosen += random() % 5 == 0 ? option + " " : "";
    return chosen;
  };
  Schedule schedule = Schedule::parse(
      sometimes({"run_ahead=0", "polled_links=0", "local_links=0", "poll_early=1", "polled_rows=64",
                 "polled_kib=1", "bulk_slots=1", "bulk_slots=2", "small_slots=1", "small_slots=2",
                 "ahead_in_flight=1", "urgent_in_flight=1", "small_chunk_bytes=512"}));
  for (int index = 0; index < kMostOperators; ++index) {
    const uint64_t first = random() % machine.cores, last = first + random() % (machine.cores - first);
    schedule.set(name_of_operator(index),
                 sometimes({fmt::format("sms={}-{}", first, last), fmt::format("sms={}", last), "tile=16",
                            "tile=48", "split=rows", "split=k", "narrow_rows=16 k_splits=3", "run_ahead=0",
                            "run_ahead=1", "link=polled", "link=counter", "link=local"}));
  }
  return schedule;
}

RandomGraph::RandomGraph(uint64_t seed, const Machine& machine, const Schedule& schedule)
    : random_(seed), graph_(machine, schedule), rows_(one_of(random_, {1, 2, 3, 4, 8, 9, 16, 21})) {
  const int cols = any_width();
  inputs_["x"] = whole_numbers(rows_ * cols, random_());
  known_.push_back(
      {copy(graph_, "first", bf16_input(graph_, "x", rows_, cols), any_cut(random_)), inputs_["x"]});

  const int operators = 2 + below(kMostOperators - 1);
  for (int index = 0; index < operators; ++index) {
    using Self = RandomGraph;
    const auto add = one_of(random_, {&Self::add_copy, &Self::add_copy, &Self::add_sum, &Self::add_linear,
                                      &Self::add_linear, &Self::add_gather, &Self::add_slice_by_hand});
    const Known& y = known_.emplace_back((this->*add)(name_of_operator(index), any_value()));
    if (index + 1 < operators && below(3) > 0) continue;
    const std::string name = fmt::format("out.{}", index);
    output(graph_, name, y.value);
    outputs_[name] = y.elements;
  }
}

int RandomGraph::any_width() { return one_of(random_, {16, 48, 48, 144, 560}); }

const RandomGraph::Known& RandomGraph::any_value() {
  return below(4) > 0 ? known_.back() : known_[below(static_cast<int>(known_.size()))];
}

const RandomGraph::Known* RandomGraph::any_of_width(int cols) {
  const Known* chosen = nullptr;
  for (const Known& known : known_)
    if (known.value.cols == cols && below(3) > 0) chosen = &known;
  return chosen;
}

RandomGraph::Known RandomGraph::add_copy(const std::string& name, const Known& x) {
  return {copy(graph_, name, x.value, any_cut(random_)), in_bf16(x.elements)};
}

RandomGraph::Known RandomGraph::add_sum(const std::string& name, const Known& x) {
  const Known* other = any_of_width(x.value.cols);
  Known y{sum(graph_, name, x.value, other != nullptr ? other->value : Value{}, any_cut(random_)),
          x.elements};
  if (other != nullptr) std::ranges::transform(y.elements, other->elements, y.elements.begin(), std::plus{});
  return y;
}

RandomGraph::Known RandomGraph::add_linear(const std::string& name, const Known& x) {
  constexpr int kTermsPerRow = 3;  // so that ten products in a row stay below 2^24
  const int depth = x.value.cols, cols = any_width();
  const Known* addend = any_of_width(cols);
  const std::vector<float> rounded = in_bf16(x.elements);
  std::vector<float> y = addend != nullptr ? addend->elements : std::vector<float>(size_t{1} * rows_ * cols);
  std::vector<float>& weights = inputs_[name + ".weight"] = std::vector<float>(size_t{1} * cols * depth);
  for (int col = 0; col < cols; ++col)
    for (int term = 0; term < kTermsPerRow; ++term) {
      const int k = below(depth);
      const float factor = one_of(random_, {-1.F, 1.F});
      weights[col * depth + k] += factor;
      for (int row = 0; row < rows_; ++row) y[row * cols + col] += factor * rounded[row * depth + k];
    }
  return {linear(graph_, name, x.value, weight(graph_, name + ".weight", cols, depth),
                 {.add = addend != nullptr ? addend->value : Value{}}),
          y};
}

RandomGraph::Known RandomGraph::add_gather(const std::string& name, const Known& x) {
  Known y{gather_rows(graph_, name, x.value, static_cast<int>(table_.size()), rows_)};
  for (int row = 0; row < rows_; ++row) {
    const auto picked = x.elements.begin() + int64_t{table_.emplace_back(below(rows_))} * x.value.cols;
    y.elements.insert(y.elements.end(), picked, picked + x.value.cols);
  }
  return {y.value, in_bf16(y.elements)};
}

RandomGraph::Known RandomGraph::add_slice_by_hand(const std::string& name, const Known& x) {
  constexpr int kPieceCols = 8;
  const int cols = std::min(48, x.value.cols);
  Known y{graph_.result(name, rows_, cols), std::vector<float>(size_t{1} * rows_ * cols)};
  for (int to = 0; to < cols; to += kPieceCols) {
    const int from = kPieceCols * below(x.value.cols / kPieceCols);
    copy_on(graph_, below(graph_.machine().cores), name, x.value.col_range({from, kPieceCols}),
            y.value.col_range({to, kPieceCols}));
    for (int row = 0; row < rows_; ++row)
      std::copy_n(&x.elements[row * x.value.cols + from], kPieceCols, &y.elements[row * cols + to]);
  }
  return {y.value, in_bf16(y.elements)};
}

}  // namespace vdcores::testing
