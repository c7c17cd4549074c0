#include "workload.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <random>
#include <utility>

#include "base/require.h"
#include "engine/runner.h"
#include "host_only.h"

namespace vdcores::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kFewestLeadInSteps = 3;
constexpr int kSpareTokens = 64;

double ms_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// A prompt of whole pages and one token is a single row once its pages are cached. Starting that far
// before its context, a batch of any size joins in one step and reaches its context together.
int lead_in_steps(int context) {
  const int steps = context % kPageTokens;
  return std::min(steps < kFewestLeadInSteps ? steps + kPageTokens : steps, context);
}

void allow_every_other_token(std::span<const Token> /*generated*/, std::span<uint32_t> allowed) {
  std::ranges::fill(allowed, 0x55555555U);
}

}  // namespace

int most_tokens_per_step(const Plan& plan) {
  return plan.speculative_config.empty() ? 1 : 1 + plan.accept.value_or(kMaxSpeculativeTokens);
}

int growth_of(const Plan& plan) {
  return std::max(plan.steps * most_tokens_per_step(plan), plan.stall / kPageTokens) + kSpareTokens;
}

Workload::Workload(Engine& engine, const Case& measured, const Plan& plan, uint64_t& next_prompt_seed)
    : engine_(engine), case_(measured), plan_(plan), next_prompt_seed_(next_prompt_seed) {}

double Workload::ms_per_step(const std::function<void()>& before_timing) {
  start_batch(case_.churn);
  before_timing();
  const size_t least = contexts_.size() * (1 + plan_.accept.value_or(0));
  size_t all_tokens = 0;
  const Clock::time_point start = Clock::now();
  for (int i = 0; i < plan_.steps; ++i) {
    const size_t tokens = step().size();
    all_tokens += tokens;
    require(tokens >= least,
            "a timed step gave {} tokens to a batch of {}: the case does not fit the model's context or "
            "--max-num-batched-tokens",
            tokens, contexts_.size());
  }
  const double ms = ms_since(start);
  tokens_per_step_ = static_cast<double>(all_tokens) / static_cast<double>(plan_.steps * contexts_.size());
  heap_while_running_ = heap_bytes();
  stop_batch();
  return ms / plan_.steps;
}

double Workload::ttft_ms() {
  Request prompt = new_prompt(case_.prefill);
  const Clock::time_point start = Clock::now();
  engine_.add(std::move(prompt));
  while (step().empty()) {
  }
  const double ms = ms_since(start);
  drain();
  return ms;
}

double Workload::stall_ms(int prompt_tokens) {
  Request prompt = new_prompt(prompt_tokens);
  start_batch(false);
  Clock::time_point last_token = Clock::now();
  const RequestId prompt_id = engine_.add(std::move(prompt));
  double longest = 0;
  for (bool prefilling = true; prefilling;) {
    const std::vector<Output> outputs = step();
    prefilling = std::ranges::count(outputs, prompt_id, &Output::request_id) == 0;
    require(outputs.size() == batch_.size() + (prefilling ? 0 : 1),
            "--stall: the batch reached the end of its context before the prompt was done");
    longest = std::max(longest, ms_since(last_token));
    last_token = Clock::now();
  }
  stop_batch();
  return longest;
}

Request Workload::request(int sequence, int prompt_tokens, uint64_t prompt_seed) const {
  Request request{.prompt_token_ids = std::vector<Token>(prompt_tokens),
                  .sampling = {.max_tokens = 1, .temperature = 0, .seed = prompt_seed, .ignore_eos = true}};
  std::mt19937_64 random(prompt_seed);
  for (Token& token : request.prompt_token_ids)
    token = static_cast<Token>(random() % engine_.info().vocab_size);
  if (case_.adapters > 0) request.adapter = adapter_name(sequence % case_.adapters);
  if (case_.sampling == "mask") request.token_mask = allow_every_other_token;
  if (case_.sampling.starts_with("top-p")) {
    // Random weights give flat logits, and a low temperature makes them peaked.
    request.sampling.temperature = case_.sampling == "top-p" ? 1.F : 0.05F;
    request.sampling.top_p = 0.9F;
  }
  return request;
}

Request Workload::new_prompt(int tokens) { return request(0, tokens, kMaxNumSeqs + next_prompt_seed_++); }

// No two sequences share a prompt, so each reads KV of its own.
void Workload::start_batch(bool churn) {
  const int lead_in = std::min(lead_in_steps(case_.contexts.front()), std::ranges::min(case_.contexts));
  std::vector<Request> requests;
  for (int i = 0; i < std::ssize(case_.contexts); ++i) {
    int prompt_tokens = case_.contexts[i] - lead_in + 1;
    if (churn && i + 1 == std::ssize(case_.contexts)) {
      prompt_tokens = (case_.contexts[i] + plan_.steps / 2) / kPageTokens * kPageTokens + 1;
    }
    engine_.add(requests.emplace_back(request(i, prompt_tokens, i)));
  }
  drain();  // Now the prompts are cached, and the adapters are on the device.

  if (churn) {
    visitor_ = std::move(requests.back());
    requests.pop_back();
  }
  std::map<RequestId, int> generated;
  contexts_.clear();
  for (Request& request : requests) {
    contexts_.push_back(static_cast<int>(request.prompt_token_ids.size()) - 1);
    request.sampling.max_tokens.reset();
    batch_.push_back(engine_.add(std::move(request)));
  }
  const auto is_behind = [&](RequestId id) { return generated[id] < lead_in; };
  // An idle engine plans two steps at once, and the second has no visitor. The first has no drafts.
  for (int steps = 0; ((churn || plan_.accept) && steps < 2) || std::ranges::any_of(batch_, is_behind);
       ++steps) {
    for (const Output& output : step()) ++generated[output.request_id];
  }
  for (size_t i = 0; i < batch_.size(); ++i) contexts_[i] += generated[batch_[i]];
  if (visitor_) contexts_.push_back(static_cast<int>(visitor_->prompt_token_ids.size()) - 1);
}

std::vector<Output> Workload::step() {
  if (visitor_) engine_.add(*visitor_);
  std::vector<Output> outputs = engine_.step();
  for (const Output& output : outputs) {
    if (output.finish_reason == FinishReason::kError) throw Error(output.error);
  }
  return outputs;
}

void Workload::drain() {
  while (engine_.has_work()) step();
}

void Workload::stop_batch() {
  for (const RequestId id : std::exchange(batch_, {})) engine_.cancel(id);
  visitor_.reset();
  drain();
}

}  // namespace vdcores::bench
