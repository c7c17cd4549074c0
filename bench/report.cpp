#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "cases.h"
#include "engine/page_pool.h"

namespace vdcores::bench {
namespace {

std::vector<int> ranks_of(const Plan& plan, const Case& measured) {
  std::vector<int> ranks(measured.adapters);
  for (int i = 0; i < measured.adapters; ++i) ranks[i] = plan.rank_of(i);
  return ranks;
}

/// Such as "16384, 7 x 128".
std::string run_lengths(const std::vector<int>& values) {
  std::vector<std::string> runs;
  for (auto first = values.begin(); first != values.end();) {
    const auto last = std::find_if(first, values.end(), [&](int value) { return value != *first; });
    runs.push_back(last - first > 1 ? fmt::format("{} x {}", last - first, *first) : fmt::to_string(*first));
    first = last;
  }
  return fmt::to_string(fmt::join(runs, ", "));
}

void print_json(const Plan& plan, const Case& measured, const Result& result) {
  nlohmann::ordered_json line = {{"version", 1},
                                 {"model", result.model},
                                 {"batch", result.contexts.size()},
                                 {"contexts", result.contexts},
                                 {"device", result.device},
                                 {"format", result.weight_format},
                                 {"kv_cache_dtype", plan.kv_cache_dtype},
                                 {"ms_per_step", result.ms_per_step},
                                 {"bytes_per_step", result.bytes_per_step},
                                 {"roof_ms", result.roof_ms},
                                 {"steps", plan.steps},
                                 {"schedule", measured.schedule},
                                 {"sampling", measured.sampling},
                                 {"churn", measured.churn},
                                 {"adapters", measured.adapters},
                                 {"ranks", ranks_of(plan, measured)}};
  if (plan.deterministic) line["deterministic"] = true;
  if (result.experts)
    line.update(
        {{"distinct_experts", result.experts->distinct}, {"uniform_experts", result.experts->uniform}});
  if (!plan.speculative_config.empty())
    line.update({{"speculative_config", nlohmann::ordered_json::parse(plan.speculative_config)},
                 {"ms_per_round", result.ms_per_step},
                 {"tokens_per_round", result.tokens_per_step}});
  if (plan.accept) line["forced_accepts"] = *plan.accept;
  if (!plan.host_only.empty()) line["host_bytes"] = result.host_bytes;
  if (result.ttft_ms) line.update({{"prefill", measured.prefill}, {"ttft_ms", *result.ttft_ms}});
  if (result.stall_ms) line.update({{"stall", plan.stall}, {"stall_ms", *result.stall_ms}});
  fmt::print("{}\n", line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

std::vector<std::string> notes_on(const Plan& plan, const Case& measured, const Result& result) {
  std::vector<std::string> notes = {measured.sampling};
  if (!measured.schedule.empty()) notes.push_back("schedule " + measured.schedule);
  if (measured.adapters > 0) notes.push_back("adapter ranks " + run_lengths(ranks_of(plan, measured)));
  if (plan.kv_cache_dtype != "auto") notes.push_back("KV in " + plan.kv_cache_dtype);
  if (plan.deterministic) notes.emplace_back("deterministic");
  if (plan.accept) {
    notes.push_back(
        fmt::format("rounds with {} drafts forced to be accepted, so not a real speed", *plan.accept));
  } else if (!plan.speculative_config.empty()) {
    notes.push_back(fmt::format("{:.2f} tokens a round", result.tokens_per_step));
  }
  if (result.experts)
    notes.push_back(fmt::format("{:.1f} experts a layer, and {:.1f} at random", result.experts->distinct,
                                result.experts->uniform));
  if (measured.churn) notes.emplace_back("churn");
  if (result.ttft_ms)
    notes.push_back(fmt::format("first token of {} in {:.2f} ms", measured.prefill, *result.ttft_ms));
  if (result.stall_ms)
    notes.push_back(fmt::format("longest wait beside {}: {:.2f} ms", plan.stall, *result.stall_ms));
  return notes;
}

void print_row(const Plan& plan, const Case& measured, const Result& result, bool first) {
  if (first) {
    fmt::print("{} in {} on {}\n{:>5}  {:<18} {:>9} {:>9} {:>8} {:>9} {:>8}  case\n", result.model,
               result.weight_format, result.device, "batch", "contexts", "ms/step", "tokens/s", "GB/step",
               "roof ms", "of roof");
  }
  const auto batch = static_cast<double>(result.contexts.size());
  fmt::print("{:>5}  {:<18} {:>9.3f} {:>9.0f} {:>8.3f} {:>9.3f} {:>7.1f}%  {}\n", result.contexts.size(),
             run_lengths(result.contexts), result.ms_per_step,
             1e3 * batch * result.tokens_per_step / result.ms_per_step,
             static_cast<double>(result.bytes_per_step) / 1e9, result.roof_ms,
             100 * result.roof_ms / result.ms_per_step, fmt::join(notes_on(plan, measured, result), "; "));
}

void print_host_row(const Plan& plan, const Case& measured, const Result& result, bool first) {
  if (first) {
    fmt::print("{} on {}\n{:>5}  {:<18} {:>9} {:>9} {:>9}  case\n", result.model, result.device, "batch",
               "contexts", "pages", "us/step", "heap KiB");
  }
  int64_t pages = 0;
  for (const int context : result.contexts) pages += pages_for(context);
  fmt::print("{:>5}  {:<18} {:>9} {:>9.1f} {:>9}  {}\n", result.contexts.size(), run_lengths(result.contexts),
             pages, 1e3 * result.ms_per_step, result.host_bytes >> 10,
             fmt::join(notes_on(plan, measured, result), "; "));
}

}  // namespace

void report(const Plan& plan, const Case& measured, const Result& result, bool first) {
  if (plan.json) {
    print_json(plan, measured, result);
  } else if (!plan.host_only.empty()) {
    print_host_row(plan, measured, result, first);
  } else {
    print_row(plan, measured, result, first);
  }
  std::fflush(stdout);
}

}  // namespace vdcores::bench
