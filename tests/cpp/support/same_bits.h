// What `deterministic` promises of logits.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <string>
#include <vector>

#include "support/plain_model.h"

namespace vdcores::testing {

/// Runs one sequence alone in a single step, and then in smaller chunks and beside others, which take
/// `other_adapters` in turn. The engine must take steps of `length` rows.
inline void expect_same_bits_in_any_batch(Engine& engine, int length, const std::string& adapter = "",
                                          const std::vector<std::string>& other_adapters = {""}) {
  const int vocab = engine.info().vocab_size;
  const std::vector<Token> mine = random_tokens(length, vocab, 1);
  const std::vector<float> alone = engine.logits({mine}, length, {adapter}).front();

  struct Batching {
    int length, others, rows_per_step;
  };
  for (const auto [first_tokens, others, rows_per_step] :
       {Batching{3, 0, 1}, {2, 10, 1}, {length, 0, length - 1}, {length, 2, length / 3 + 1}}) {
    std::vector<std::vector<Token>> sequences;
    std::vector<std::string> adapters;
    for (int other = 0; other < others; ++other) {
      sequences.push_back(random_tokens(1 + first_tokens / (other + 2), vocab, 2 + other));
      adapters.push_back(other_adapters[other % other_adapters.size()]);
    }
    sequences.emplace_back(mine.begin(), mine.begin() + first_tokens);
    adapters.push_back(adapter);
    const std::vector<float> among = engine.logits(sequences, rows_per_step, adapters).back();
    EXPECT_EQ(std::memcmp(among.data(), alone.data(), among.size() * sizeof(float)), 0)
        << "beside " << others << " others, " << rows_per_step << " rows a step; the relative error is "
        << relative_error(among, std::span(alone).first(among.size()));
  }
}

}  // namespace vdcores::testing
