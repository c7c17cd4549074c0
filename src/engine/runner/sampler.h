// Draws tokens from the logits that a model's program left on the device.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/runner.h"
#include "graph/schedule.h"
#include "graph/step_table.h"
#include "ops/speculation/speculation.h"
#include "runtime/backend.h"

namespace vdcores {

/// Whether the model's own greedy choice is not enough for some sample of the step.
bool needs_sampler(const Step& step);

/// Whether a step with drafts leaves the sequence's counts for `Acceptor` to bring up to date.
bool counts_after_accepting(const StepSequence& sequence);

/// The key of the random numbers for the token that comes `ahead` draws after the sequence's first.
std::array<uint32_t, 2> noise_of(const StepSequence& sequence, int ahead);

/// Owns the sampling programs and each slot's penalty state.
class Sampler {
 public:
  struct Source {
    Layout layout;  // of the logits; there are as many slots as rows
    std::byte* logits = nullptr;
    std::byte* chosen = nullptr;  // a token for each row, which a launch overwrites
    int drawable = 0;             // tokens below this may be drawn
    int draft_places = 0;         // with speculation: how far `chosen` goes on
  };

  Sampler(Backend& backend, const Source& source, const Schedule& schedule);

  /// Those that its programs need.
  static std::vector<KernelSpec> kernels(const Layout& logits, const Machine& machine,
                                         const Schedule& schedule, int draft_places = 0);

  /// Loads every program that a step can need.
  void load_all();
  void set_schedule(const Schedule& schedule);

  /// The tensors that accepting shares with drawing, and where each lies.
  static speculation::AcceptanceTensors declare_shared(Graph& graph, const Layout& logits, int draft_places);
  [[nodiscard]] std::byte* address_of(const Tensor& tensor) const;

  /// Memory for the outcomes of one launch.
  Buffer allocate_outcomes() const;

  /// Checks the step's options and copies them, for the next `launch`.
  void prepare(const Step& step);
  /// `masks` is as for `Runner::submit_draws`.
  void launch(std::span<const uint32_t> masks, std::byte* outcomes);

  /// Once the launch has ended. `log_total` is the log-sum-exp of the sample's logits.
  static Sample read(const std::byte* outcomes, int sample, float log_total);

 private:
  struct Key {
    int rows = 0;
    int searches = 0;
    bool verifies = false;  // some row has counts that lack drafts

    auto operator<=>(const Key&) const = default;
  };

  std::shared_ptr<Executable> load(const Key& key) const;
  void write_scored_row(int row, Token token, int ranked);
  void write_row(int row, const StepSequence& sequence, int ahead);

  Backend& backend_;
  Source source_;
  Schedule schedule_;
  Buffer scores_, usages_, last_drawn_;
  std::map<Key, std::shared_ptr<Executable>> programs_;

  // Of the prepared step.
  Key key_;
  StepTable table_;
  std::vector<int> masked_rows_;
};

}  // namespace vdcores
