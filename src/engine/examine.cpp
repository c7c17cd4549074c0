#include "engine/examine.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/require.h"
#include "engine/runner/device_runner.h"
#include "engine/runner/program_cache.h"
#include "engine/runner/step_writer.h"
#include "engine/speculation/methods.h"
#include "ops/backends/backends.h"
#include "ops/linear/linear.h"
#include "trace/inspect.h"
#include "trace/traffic.h"

namespace vdcores {
namespace {

/// A greedy step in which every sequence has tokens and pages of its own, and if it decodes, the longest
/// draft.
class MadeUpStep {
 public:
  MadeUpStep(const ModelConfig& config, const StepCase& wanted, const DraftMethod* method) {
    const std::vector<int> positions = wanted.prefill > 0 ? std::vector{0} : wanted.contexts;
    require(!positions.empty() && positions.size() <= kMaxNumSeqs, "a step has 1 to {} sequences, not {}",
            kMaxNumSeqs, positions.size());
    const int own_tokens = std::max(wanted.prefill, 1);
    tokens_.resize(positions.size() * own_tokens);
    for (int row = 0; row < std::ssize(tokens_); ++row) tokens_[row] = row % config.vocab;
    const int drafts = method != nullptr && wanted.prefill == 0 ? method->traits().most_drafts : 0;
    const int rows = own_tokens + drafts;
    step_.prepares_drafts = drafts > 0;
    for (const int position : positions) {
      require(position >= 0 && int64_t{position} + rows <= config.max_positions,
              "the step needs {} positions, but the model has {}", int64_t{position} + rows,
              config.max_positions);
      std::vector<PageId>& pages = pages_.emplace_back(ceil_div(position + rows, kPageTokens));
      std::iota(pages.begin(), pages.end(), page_count_);
      page_count_ += static_cast<int>(pages.size());
      step_.sequences.push_back(
          {.tokens = std::span(tokens_).subspan(step_.sequences.size() * own_tokens, own_tokens),
           .position = position,
           .pages = pages,
           .sampled_rows = 1 + drafts,
           .sampling = &sampling_,
           .slot = sequences(),
           .drafts = made_up_drafts(drafts)});
    }
    require(drafts == 0 || this->rows() <= kMostVerifiedRows, "a step with drafts has up to {} rows, not {}",
            kMostVerifiedRows, this->rows());
  }
  MadeUpStep(const MadeUpStep&) = delete;
  MadeUpStep& operator=(const MadeUpStep&) = delete;

  /// Gives the sequences pages in these pools too.
  void add_windows(std::span<const WindowPool> pools) {
    for (const WindowPool& pool : pools)
      for (PageId next = 1; StepSequence& sequence : step_.sequences) {
        std::vector<PageId>& pages =
            pages_.emplace_back(sequence.pages.size() - first_page_in_window(pool.window, sequence.position));
        for (PageId& page : pages) page = next++;
        sequence.window_pages.emplace_back(pages);
      }
  }

  const Step& step() const { return step_; }
  int sequences() const { return static_cast<int>(step_.sequences.size()); }
  int rows() const { return sequences() * step_.sequences.front().rows(); }
  int samples() const { return sequences() * step_.sequences.front().sampled_rows; }
  int pages() const { return page_count_; }

 private:
  std::span<const Token> made_up_drafts(int count) {
    std::vector<Token>& drafts = drafts_.emplace_back(count);
    for (int index = 0; index < count; ++index)
      drafts[index] = index == 0 ? draft_after_sample(sequences()) : draft_of_slot(sequences(), index);
    return drafts;
  }

  SamplingParams sampling_{.temperature = 0};
  std::vector<Token> tokens_;
  std::vector<std::vector<Token>> drafts_;
  std::vector<std::vector<PageId>> pages_;
  int page_count_ = 1;  // page 0 is the runner's
  Step step_;
};

/// The hub's cache keeps a model in models--OWNER--NAME/snapshots/REVISION.
std::string short_name(const std::string& model) {
  const std::filesystem::path folder = (std::filesystem::path(model) / "").parent_path();
  const std::string cached = folder.parent_path().parent_path().filename().string();
  return cached.starts_with("models--") ? cached.substr(cached.rfind("--") + 2) : folder.filename().string();
}

}  // namespace

std::string inspect_model(const std::string& model, const StepCase& step, const EngineOptions& options,
                          InspectOptions shown) {
  const Machine machine = Machine::named(shown.machine);
  const Schedule schedule = schedule_of(options);
  const ModelSource source = open_structure(model);
  if (shown.graph) return ir::listing(served_model(source, options, true)->graph);
  if (shown.cores.empty()) {
    shown.cores.resize(schedule.narrowed(machine).cores);
    std::iota(shown.cores.begin(), shown.cores.end(), 0);
  }
  return inspect_step(source, step, machine, options, shown.cores);
}

graph::Profile trace_model(const std::string& model, const StepCase& step, const EngineOptions& options,
                           PictureOptions view) {
  const ModelSource source = open_model(model);
  std::unique_ptr<Backend> backend = open_device(options.device, options.threads, options.on_notice);
  if (view.title.empty())
    view.title = fmt::format("{}, {}, {}{}{}", short_name(model),
                             step.prefill > 0 ? fmt::format("prefill {}", step.prefill)
                                              : fmt::format("batch {}", step.contexts.size()),
                             backend->description(), options.schedule.empty() ? "" : ", ", options.schedule);
  const Timeline timeline = trace_step(source, step, std::move(backend), options);
  return {trace::shown(view.title) + "\n" + summary(timeline), perfetto_json(timeline),
          picture(timeline, view)};
}

std::string inspect_step(const ModelSource& source, const StepCase& step, const Machine& machine,
                         EngineOptions options, const std::vector<int>& cores) {
  options.speculative_config = none_unless_asked(options.speculative_config);
  const ModelConfig& config = source.config;
  const bool is_gpu = machine.name != "cpu";
  const std::shared_ptr<DraftMethod> method = open_draft_method(source, options, is_gpu);
  const MadeUpStep made_up(config, step, method.get());
  const Schedule schedule = schedule_of(options);
  const auto model = served_model(source, options, is_gpu, method.get());
  const StepTensors tensors(*model, row_bucket(std::max(made_up.rows(), kNarrowRows + 1), is_gpu),
                            row_bucket(made_up.samples(), is_gpu), method.get());
  const ProgramFacts facts{model,        tensors, machine,       schedule, {.pages = made_up.pages()},
                           config.vocab, 0,       made_up.rows()};
  StepWriter writer(facts, made_up.step(), is_gpu);

  std::string text;
  const auto describe = [&](const ProgramKey& key, auto write_table) {
    StepProgram compiled = compile_step(facts, key);
    StepTable table;
    std::invoke(write_table, writer, compiled.format, table);
    const VerifiedProgram program(std::move(compiled.program));
    text.append(text.empty() ? "" : "\n").append(inspect(*program, table.words(), cores));
  };
  describe(writer.layers_key(), &StepWriter::write_layers);
  if (writer.needs_head()) describe(writer.head_key(), &StepWriter::write_head);
  report_idle_rules(facts, options.on_notice);
  return text;
}

Timeline trace_step(const ModelSource& model, const StepCase& step, std::unique_ptr<Backend> backend,
                    EngineOptions options) {
  options.speculative_config = none_unless_asked(options.speculative_config);
  MadeUpStep made_up(model.config, step, open_draft_method(model, options, backend->is_gpu()).get());
  options.max_num_seqs = made_up.sequences();
  options.max_num_batched_tokens = made_up.rows();
  options.kv_cache_tokens = int64_t{made_up.pages()} * kPageTokens;

  Timeline timeline;
  int steps_left = backend->is_gpu() ? 20 : 2;
  backend->observe([&](const Program& program, std::span<const int32_t> table, const Trace& trace) {
    if (steps_left == 1) timeline.add(program, table, trace);
  });
  const std::unique_ptr<Runner> runner = make_runner(model, options, std::move(backend));
  made_up.add_windows(runner->limits().windows);
  for (; steps_left > 0; --steps_left) {
    runner->submit(made_up.step());
    runner->collect();
  }
  return timeline;
}

}  // namespace vdcores
