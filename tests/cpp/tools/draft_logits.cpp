// Generates a reply with drafts of full length, and shows the logits from which each draft was chosen, so
// that the Python tests can compare a draft network with its reference. The draws are hot, so that some
// drafts are accepted.
//
//   draft_logits cpu|emulator FOLDER SPECULATIVE_CONFIG MAX_TOKENS "ID ID ..."
//
// It prints {"tokens": the prompt and the reply, "rounds": [{"position": of the token before the drafts,
// "drafts": their tokens, "logits": a row for each, of which only the draft's own columns count}]}.
#include <cstdio>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>
#include <string>

#include "base/require.h"
#include "engine/speculation/config.h"
#include "engine/speculation/method.h"
#include "models/draft_network.h"
#include "ops/sampling/noise.h"
#include "ops/speculation/speculation.h"
#include "support/devices.h"
#include "support/engines.h"

namespace vdcores::testing {
namespace {

constexpr float kTemperature = 5;

/// Watches the runs of a back end that does each one when it is waited for.
class Watcher {
 public:
  explicit Watcher(int vocab) : vocab_(vocab) {}

  void see(const Program& program, std::span<const int32_t> table) {
    const auto has = [&](const char* name) {
      return std::ranges::count(program.nodes, name, &NodeInfo::name) > 0;
    };
    if (has("draft.choose")) {
      const auto* choices = reinterpret_cast<const speculation::DraftChoice*>(table.data());
      int row = 0;  // each has a task that chooses
      for (const CoreStreams& core : program.cores)
        for (const Task& task : core.tasks)
          if (program.nodes[task.node].name == "draft.choose") keep(row, choices[row]), ++row;
    }
    if (!has("accept")) return;
    const auto words = table.subspan(table[speculation::AcceptanceTable::kDrafts],
                                     table[speculation::AcceptanceTable::kDrafts + 1]);
    nlohmann::json& round = rounds.emplace_back();
    round["position"] = tokens.size() - 1;
    for (const Token draft : words.first(words.size() - 1)) {
      round["drafts"].push_back(drafts_.at(draft).token);
      round["logits"].push_back(drafts_.at(draft).logits);
    }
  }

  Runner* runner = nullptr;
  std::vector<Token> tokens;
  std::vector<nlohmann::json> rounds;

 private:
  struct Draft {
    std::vector<float> logits;
    Token token = 0;
  };

  void keep(int row, const speculation::DraftChoice& choice) {
    const std::vector<float>& ids = network_of(runner->draft_method())->files().token_ids;
    Draft& draft = drafts_[choice.place] = {std::vector<float>(ids.empty() ? vocab_ : ids.size())};
    runner->read_logits(row, draft.logits);
    float best = -INFINITY;
    for (int col = 0; col < std::ssize(draft.logits); ++col) {
      const Token token = ids.empty() ? col : static_cast<Token>(ids[col]);
      const float noise = sampling::gumbel(sampling::uniform(choice.noise[0], choice.noise[1], token));
      if (const float score = draft.logits[col] * choice.coldness + noise; score > best)
        best = score, draft.token = token;
    }
  }

  int vocab_;
  std::map<Token, Draft> drafts_;  // by place
};

void show_draft_logits(std::span<char*> arguments) {
  require(arguments.size() == 6, "give a device, a folder, a configuration, a length and a prompt");
  const ModelSource model = open_model(arguments[2]);
  Watcher watcher(model.config.vocab);
  std::istringstream ids(arguments[5]);
  watcher.tokens.assign(std::istream_iterator<Token>(ids), {});

  std::unique_ptr<Backend> backend =
      open(std::string(arguments[1]) == "cpu" ? Device::kCpu : Device::kEmulator);
  backend->observe([&](const Program& program, std::span<const int32_t> table, const Trace& /*trace*/) {
    watcher.see(program, table);
  });
  const EngineOptions options{.max_num_seqs = 1,
                              .max_num_batched_tokens = 16,
                              .kv_cache_tokens = 1024,
                              .poison_buffers = true,
                              .speculative_config = parse_speculative_config(arguments[3])};
  EngineCore engine(make_runner(model, options, std::move(backend)), model.config.vocab, {}, options);
  watcher.runner = &engine.runner();
  engine.force_accepts(kNone);
  engine.add(
      {watcher.tokens, {.max_tokens = std::stoi(arguments[4]), .temperature = kTemperature, .seed = 1}});
  while (engine.has_work())
    for (const Output& output : engine.step()) {
      require(output.token.has_value(), "{}", output.error);
      watcher.tokens.push_back(output.token.value_or(0));
    }
  fmt::print("{}\n", nlohmann::json{{"tokens", watcher.tokens}, {"rounds", watcher.rounds}}.dump());
}

}  // namespace
}  // namespace vdcores::testing

int main(int argc, char** argv) try {
  vdcores::testing::show_draft_logits({argv, static_cast<size_t>(argc)});
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
