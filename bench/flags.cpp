#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "base/require.h"
#include "cases.h"
#include "checkpoint/config.h"
#include "models/quantization.h"
#include "ops/backends/backends.h"
#include "vdcores/engine.h"

namespace vdcores::bench {
namespace {

constexpr int kMaxTokens = 1 << 24;

/// The values of each flag that multiplies the cases.
struct Axes {
  std::vector<int> batches = {1};
  std::vector<int> even_contexts = {128};
  std::vector<std::string> context_lists;
  std::vector<std::string> schedules = {""};
  std::vector<int> adapters = {0};
  std::vector<std::string> samplings = {"greedy"};
  std::vector<int> prefills = {0};
  bool churn = false;
};

std::vector<int> parse_contexts(const std::string& list) {
  std::vector<int> contexts;
  const char* const end = list.data() + list.size();
  for (const char* next = list.data();; ++next) {
    int context = 0;
    next = std::from_chars(next, end, context).ptr;
    require(context > 0 && context <= kMaxTokens && (next == end || *next == ','),
            "--contexts: '{}' is not a list of lengths such as 16384,128,128", list);
    contexts.push_back(context);
    if (next == end) return contexts;
  }
}

template <class T>
void multiply(std::vector<Case>& cases, T Case::* field, const std::vector<T>& values) {
  std::vector<Case> product;
  for (Case one : cases) {
    for (const T& value : values) {
      one.*field = value;
      product.push_back(one);
    }
  }
  cases = std::move(product);
}

std::vector<Case> cases_of(const Axes& axes, bool with_even_batches, bool with_stall) {
  std::vector<Case> cases;
  for (const int context : with_even_batches ? axes.even_contexts : std::vector<int>{}) {
    for (const int batch : axes.batches) cases.push_back({.contexts = std::vector(batch, context)});
  }
  for (const std::string& list : axes.context_lists) cases.push_back({.contexts = parse_contexts(list)});
  for (const Case& one : cases) {
    const bool has_visitor = axes.churn || with_stall;
    require(std::ssize(one.contexts) + (has_visitor ? 1 : 0) <= kMaxNumSeqs,
            "a batch of {} is too large: {} sequences can run{}", one.contexts.size(), kMaxNumSeqs,
            has_visitor ? ", and --churn or --stall adds one" : "");
  }
  multiply(cases, &Case::schedule, axes.schedules);
  multiply(cases, &Case::adapters, axes.adapters);
  multiply(cases, &Case::sampling, axes.samplings);
  multiply(cases, &Case::churn, axes.churn ? std::vector{false, true} : std::vector{false});
  multiply(cases, &Case::prefill, axes.prefills);
  return cases;
}

void declare_flags(CLI::App& app, Plan& plan, Axes& axes) {
  const auto list = [&](const char* name, auto& values, const char* help, const CLI::Validator& check) {
    return app.add_option(name, values, help)->delimiter(',')->check(check);
  };
  const CLI::Range length(1, kMaxTokens);
  app.set_version_flag("--version", VDCORES_VERSION);
  app.add_option("--model", plan.models,
                 fmt::format("Hugging Face folders, or shapes with random weights: {}",
                             fmt::join(shape_names(), ", ")))
      ->required();
  list("--quantization", plan.quantizations, "How the weights are held; none,fp8 compares two",
       CLI::IsMember(Quantization::options()))
      ->default_str("auto");
  app.add_option("--kv-cache-dtype", plan.kv_cache_dtype, "auto or fp8")->capture_default_str();
  app.add_flag("--deterministic", plan.deterministic, "The same bits alone and in any batch");
  app.add_option("--speculative-config", plan.speculative_config,
                 R"(Drafts tokens, as with {"method": "ngram"})");
  app.add_option("--accept", plan.accept, "Time rounds with full drafts, of which so many count as right")
      ->check(CLI::Range(0, kMaxSpeculativeTokens))
      ->needs("--speculative-config");
  list("--batch", axes.batches, "Batch sizes, such as 1,2,4,8", CLI::Range(1, kMaxNumSeqs))->default_str("1");
  list("--context", axes.even_contexts, "Tokens in each sequence at the start", length)->default_str("128");
  app.add_option("--contexts", axes.context_lists, "One uneven batch, such as 16384,128,128; repeatable");
  app.add_option("--steps", plan.steps, "Decode steps to time")->check(length)->capture_default_str();
  app.add_option("--repeats", plan.repeats, "Report the median of this many runs")
      ->check(CLI::Range(1, 1000));
  list("--adapters", axes.adapters, "Random adapters dealt over the batch; 0,8 compares with none",
       CLI::Range(0, kMaxNumSeqs));
  list("--rank", plan.ranks, "Their ranks, dealt in turn", CLI::Range(1, kMaxLoraRank))
      ->default_str("16")
      ->needs("--adapters");
  list("--sampling", axes.samplings, "Ways to draw tokens",
       CLI::IsMember({"greedy", "top-p", "top-p-peaked", "mask"}))
      ->default_str("greedy");
  app.add_flag("--churn", axes.churn, "Run each case again, with a cached sequence replaced on every step")
      ->excludes("--accept");
  list("--prefill", axes.prefills, "Also time the first token of a new prompt of this length", length);
  app.add_option("--stall", plan.stall,
                 "Also time the batch's longest wait while a prompt of this length prefills")
      ->check(length)
      ->excludes("--speculative-config");
  app.add_option("--schedule", axes.schedules, "Schedule options; repeatable, to run each case under each");
  app.add_option("--device", plan.device, "auto, cpu, cuda or cuda:N")->capture_default_str();
  app.add_option("--threads", plan.threads, "Threads of the CPU back end")
      ->check(CLI::Range(1, kMostCpuThreads));
  app.add_option("--host-only", plan.host_only,
                 "Time only the host's planning for this card, such as h100; needs no GPU")
      ->excludes("--device", "--threads");
  app.add_option("--max-num-batched-tokens", plan.max_num_batched_tokens, "Tokens in one step")
      ->check(length);
  app.add_flag("--json", plan.json, "Print a line of JSON for each case");
}

}  // namespace

std::optional<Plan> parse_flags(int argc, const char* const* argv) {
  Plan plan;
  Axes axes;
  CLI::App app("Times the engine's steps against a plain read of the same bytes.", "vdcores-bench");
  declare_flags(app, plan, axes);
  app.footer("See also: vdcores-bench inspect --help, vdcores-bench trace --help.");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& done) {
    app.exit(done);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    refuse("{}; see --help", error.what());
  }
  require(plan.host_only.empty() || plan.accept.value_or(0) == 0,
          "--accept above 0 needs a device that accepts the drafts, and --host-only has none");
  const bool with_even_batches =
      axes.context_lists.empty() || app.count("--batch") + app.count("--context") > 0;
  plan.cases = cases_of(axes, with_even_batches, plan.stall > 0);
  return plan;
}

}  // namespace vdcores::bench
