#include <fmt/format.h>

#include <limits>
#include <numeric>

#include "checkpoint/checkpoint.h"
#include "checkpoint/model_folder.h"

namespace vdcores {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string entry(const std::string& name, const char* dtype, const char* shape, int64_t begin, int64_t end) {
  return fmt::format(R"("{}": {{"dtype": "{}", "shape": {}, "data_offsets": [{}, {}]}})", name, dtype, shape,
                     begin, end);
}

std::string safetensors(const std::string& entries, const std::string& data) {
  const std::string header = R"({"__metadata__": {"format": "pt"}, )" + entries + "}";
  return bytes_of<uint64_t>({header.size()}) + header + data;
}

std::string one_value(const std::string& name, float value) {
  return safetensors(entry(name, "BF16", "[1]", 0, 2), bytes_of<bf16>({bf16(value)}));
}

std::vector<float> read(const WeightSource& weights, const char* name, int rows, int cols,
                        int first_row = 0) {
  std::vector<bf16> values(int64_t{rows - first_row} * cols);
  weights.read_rows(name, rows, cols, first_row, rows - first_row, values.data());
  return {values.begin(), values.end()};
}

class Weights : public ModelFolderTest {
 protected:
  std::string refusal() const {
    return refusal_of([&] { const Checkpoint checkpoint(folder_); });
  }
};

TEST_F(Weights, ConvertsALongTensorFromAnyRow) {
  constexpr int kRows = 3, kCols = 20001;
  std::vector<float> values(size_t{kRows} * kCols);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 251);
  write("model.safetensors",
        safetensors(entry("w", "F32", "[3, 20001]", 0, 4L * kRows * kCols), bytes_of(values)));
  EXPECT_EQ(read(Checkpoint(folder_), "w", kRows, kCols, 1),
            std::vector(values.begin() + kCols, values.end()));
}

TEST_F(Weights, ConvertsF16AndF32WithOneNotice) {
  write("model.safetensors",
        safetensors(entry("odd", "U8", "[1]", 0, 1) + "," + entry("half", "F16", "[6]", 1, 13) + "," +
                        entry("single", "F32", "[2, 2]", 13, 29),
                    "x" + bytes_of<uint16_t>({0x3C00, 0xC500, 0x0001, 0x0400, 0x7BFF, 0xFC00}) +
                        bytes_of<float>({1, 2, 1.00390625F, -1.01171875F})));
  const Checkpoint weights(folder_);
  EXPECT_THAT(read(weights, "half", 1, 6),
              ElementsAre(1, -5, 0x1p-24F, 0x1p-14F, 65536, -std::numeric_limits<float>::infinity()));
  EXPECT_THAT(read(weights, "single", 2, 2, 1), ElementsAre(1, -1.015625F));  // ties go to even
  EXPECT_THAT(weights.notices(), ElementsAre(HasSubstr("converting F16 and F32 weights")));
  EXPECT_THAT(refusal_of([&] { weights.check("odd", 1, 1); }), HasSubstr("tensor odd has type U8"));
}

TEST_F(Weights, ChecksNamesShapesAndRows) {
  write("model.safetensors", safetensors(entry("w", "BF16", "[2, 3]", 0, 12), std::string(12, 0)));
  const Checkpoint weights(folder_);
  EXPECT_THAT(weights.notices(), ElementsAre());
  EXPECT_THAT(refusal_of([&] { weights.check("w", 3, 2); }),
              HasSubstr("model.safetensors: tensor w has shape [2, 3], but the model needs [3, 2]"));
  EXPECT_THAT(refusal_of([&] { weights.check("lm_head.weight", 2, 3); }),
              HasSubstr("model.safetensors: has no tensor lm_head.weight"));
  EXPECT_THAT(refusal_of([&] { weights.read_rows("w", 2, 3, 1, 2, nullptr); }), HasSubstr("cannot read"));
}

TEST_F(Weights, FollowsTheIndexAndIgnoresOtherFiles) {
  write("one.safetensors", one_value("a", 1));
  write("consolidated.safetensors", "not even read");
  EXPECT_THAT(refusal(), HasSubstr("nor the index model.safetensors.index.json"));

  write("model.safetensors.index.json",
        R"({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})");
  EXPECT_THAT(refusal(), HasSubstr(R"("two.safetensors", but that shard is missing)"));
  write("two.safetensors", one_value("a", 2));
  EXPECT_THAT(refusal(), HasSubstr("that shard has no such tensor"));
  write("two.safetensors", one_value("b", 2));
  const Checkpoint weights(folder_);
  EXPECT_THAT(weights.names(), ElementsAre("a", "b"));
  EXPECT_THAT(read(weights, "b", 1, 1), ElementsAre(2));

  write("model.safetensors.index.json", R"({"weight_map": {"a": "../one.safetensors"}})");
  EXPECT_THAT(refusal(), HasSubstr("a shard must be a file beside the index"));
}

TEST_F(Weights, TakesAllOfAShardButNothingTwice) {
  write("model.safetensors.index.json", R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})");
  write("1.safetensors", one_value("a", 1));
  const auto beside_b = [&](const char* name) {
    write("2.safetensors",
          safetensors(entry("b", "BF16", "[1]", 0, 2) + "," + entry(name, "BF16", "[1]", 2, 4), "abcd"));
  };
  beside_b("unlisted");
  EXPECT_THAT(Checkpoint(folder_).names(), ElementsAre("a", "b", "unlisted"));
  beside_b("a");
  EXPECT_THAT(refusal(), HasSubstr("tensor a is in both 1.safetensors and 2.safetensors"));
}

TEST_F(Weights, ALeftoverIsRefusedUnlessItCannotMatter) {
  const auto refusal_with = [&](const char* name) {
    write("model.safetensors", one_value(name, 1));
    return refusal_of([&] { Checkpoint(folder_).refuse_leftovers({"used"}); });
  };
  for (const char* name : {"model.layers.20.mlp.up_proj.weight", "model.layers.0.self_attn.q_proj.bias",
                           "model.layers.0.mlp.up_proj.weight_scale", "score.weight"})
    EXPECT_THAT(refusal_with(name), HasSubstr(fmt::format("has tensor {}, which the model", name)));
  for (const char* name : {"used", "lm_head.weight", "model.layers.0.self_attn.rotary_emb.inv_freq",
                           "model.layers.0.self_attn.k_scale", "model.layers.0.mlp.up_proj.input_scale",
                           "model.visual.blocks.0.weight", "vision_tower.proj.weight", "mtp.fc.weight"})
    EXPECT_THAT(refusal_with(name), HasSubstr("nothing was refused"));
}

TEST_F(Weights, AreThoseThatTransformersWouldLoad) {
  write("model.safetensors", one_value("usual", 1));
  write("tuned.safetensors", one_value("tuned", 1));
  write("config.json", tiny_config(R"("transformers_weights": "tuned.safetensors")"));
  EXPECT_TRUE(open_model(folder_).weights->contains("tuned"));
  write("config.json", tiny_config(R"("transformers_weights": "../tuned.safetensors")"));
  EXPECT_THAT(refusal_of([&] { open_model(folder_); }), HasSubstr("transformers_weights is"));
  write("config.json", tiny_config());
  write("adapter_config.json", "{}");
  EXPECT_THAT(refusal_of([&] { open_model(folder_); }), HasSubstr("adapter_config.json beside a model"));
}

TEST_F(Weights, NamesOtherFormats) {
  EXPECT_THAT(refusal(), HasSubstr("model.safetensors is missing"));
  write("pytorch_model.bin", "");
  EXPECT_THAT(refusal(), HasSubstr("has pytorch_model.bin, but only safetensors"));
  write("model.gguf", "");
  EXPECT_THAT(refusal(), HasSubstr("has model.gguf, but only safetensors"));
  std::filesystem::create_symlink("gone", folder_ / "model.safetensors");
  EXPECT_THAT(refusal(), HasSubstr("model.safetensors: cannot be read"));
}

TEST_F(Weights, NamesWhatIsWrongWithAFile) {
  const std::string data(8, 0);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"},
      {"<!DOCTYPE html><html>", "is not a safetensors file"},
      {safetensors("]", data), "is not valid JSON"},
      {safetensors(R"("w": 1)", data), "w is 1, but it must be an object"},
      {safetensors(R"("w": {"dtype": "F32", "shape": [], "data_offsets": [0]})", data), "two entries"},
      {safetensors(entry("w", "F32", "[-1]", 0, 4), data), "w.shape[0] is -1"},
      {safetensors(entry("w", "F32", "[4294967296, 4294967296]", 0, 0), data), "no tensor is that large"},
      {safetensors(entry("w", "F32", "[1]", -4, 0), data), "w.data_offsets[0] is -4"},
      {safetensors(entry("w", "F32", "[1]", 4, 0), data), "w.data_offsets[1] is 0"},
      {safetensors(entry("w", "F32", "[2]", 0, 4), data), "spans 4 bytes where the type and shape need 8"},
      {safetensors(entry("a", "F32", "[1]", 0, 4) + "," + entry("b", "F32", "[1]", 2, 6), data),
       "tensors a and b overlap"},
  };
  for (const auto& [content, message] : cases) {
    write("model.safetensors", content);
    EXPECT_THAT(refusal(), AllOf(HasSubstr("model.safetensors"), HasSubstr(message)));
  }
}

TEST_F(Weights, ACutAnywhereIsCalledACut) {
  const std::string whole = one_value("w", 1);
  for (size_t size = 0; size < whole.size(); ++size) {
    write("model.safetensors", whole.substr(0, size));
    EXPECT_THAT(refusal(), HasSubstr("cut off")) << size;
  }
}

TEST_F(Weights, AStoredHeadIsTiedOnlyIfItEqualsTheEmbeddings) {
  write("config.json", tiny_config(R"("tie_word_embeddings": true)"));
  const int size = 300 * 64 * 2;
  const std::string embeddings = entry("model.embed_tokens.weight", "BF16", "[300, 64]", 0, size);
  const std::string both = embeddings + "," + entry("lm_head.weight", "BF16", "[300, 64]", size, 2L * size);
  const std::string table(size, 1);
  const auto is_tied = [&](const std::string& file) {
    write("model.safetensors", file);
    return open_model(folder_).config.tied_embeddings;
  };
  EXPECT_TRUE(is_tied(safetensors(embeddings, table)));
  EXPECT_TRUE(is_tied(safetensors(both, table + table)));
  EXPECT_FALSE(is_tied(safetensors(both, table + table.substr(1) + "x")));
}

TEST_F(Weights, OpensAShapeAndNamesWhatIsNoModel) {
  EXPECT_EQ(open_model("qwen3-8b").config.layers, 36);
  EXPECT_THAT(refusal_of([] { open_model("qwen3-9b"); }),
              AllOf(HasSubstr("qwen3-9b"), HasSubstr("qwen3-8b")));
  write("model.gguf", "");
  EXPECT_THAT(refusal_of([&] { open_model(folder_ / "model.gguf"); }), HasSubstr("model.gguf: is a file"));
}

TEST(RandomWeights, DependOnSeedAndNameButNotOnHowTheyAreRead) {
  const std::vector<float> whole = read(RandomWeights(1), "a", 3, 1027);
  EXPECT_EQ(read(RandomWeights(1), "a", 3, 1027, 2), std::vector(whole.end() - 1027, whole.end()));
  EXPECT_NE(read(RandomWeights(2), "a", 3, 1027), whole);
  EXPECT_NE(read(RandomWeights(1), "b", 3, 1027), whole);
}

TEST(RandomWeights, HaveARealisticScaleAndUnrelatedRows) {
  constexpr int kCols = 16384;
  const auto mean_product = [](const float* a, const float* b) {
    return std::inner_product(a, a + kCols, b, 0.0) / kCols;
  };
  const std::vector<float> matrix = read(RandomWeights(), "up_proj.weight", 2, kCols);
  EXPECT_NEAR(mean_product(matrix.data(), matrix.data()) * kCols, 1, 0.04);
  EXPECT_NEAR(mean_product(matrix.data(), &matrix[kCols]) * kCols, 0, 0.04);
  EXPECT_NEAR(mean_product(matrix.data(), &matrix[1]) * kCols, 0, 0.04);
  EXPECT_THAT(read(RandomWeights(), "q_norm.weight", 1, 128), testing::Each(testing::FloatNear(1, 0.18F)));
  EXPECT_THAT(read(RandomWeights(), "q_proj.bias", 1, 128), testing::Each(testing::FloatNear(0, 0.18F)));
}

}  // namespace
}  // namespace vdcores
