#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "vdcores/error.h"

namespace vdcores {

/// A test with a folder of its own.
class ModelFolderTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = std::filesystem::temp_directory_path() / "vdcores-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder_ = name;
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  void write(const std::string& name, const std::string& content) const {
    std::ofstream(folder_ / name, std::ios::binary) << content;
  }

  std::filesystem::path folder_;
};

/// The message of the `InputError` that `action` throws.
template <class Action>
std::string refusal_of(const Action& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "(nothing was refused)";
}

/// A tiny Llama's `config.json`. Of two equal keys the later wins, so `changes` overrides.
inline std::string tiny_config(const std::string& changes = "") {
  return R"({"model_type": "llama", "vocab_size": 300, "hidden_size": 64, "intermediate_size": 96,
             "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2,
             "max_position_embeddings": 1024)" +
         (changes.empty() ? "" : ", " + changes) + "}";
}

}  // namespace vdcores
