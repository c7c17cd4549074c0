#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "support/plain_model.h"

namespace vdcores::testing {

/// A checkpoint of one layer with random weights, in a temporary folder.
class DraftFolder {
 public:
  static DraftFolder model(const TinyShape& shape);
  /// As its authors store one. Its head leaves out every third token.
  static DraftFolder eagle3(const TinyShape& target);
  /// The same, with the target's embeddings and head.
  static DraftFolder dflash(const TinyShape& target);

  DraftFolder(const DraftFolder&) = delete;
  DraftFolder& operator=(const DraftFolder&) = delete;
  ~DraftFolder() { std::filesystem::remove_all(folder_); }

  /// Sets a key of config.json.
  void set(const std::string& key, const nlohmann::json& value) const;

  [[nodiscard]] std::string path() const { return folder_.string(); }

 private:
  struct Tensor {
    std::string name;
    int rows, cols;
  };

  DraftFolder(const TinyShape& shape, const std::string& settings, const std::string& layer,
              int attended_cols, std::vector<Tensor> tensors);
  void write(const std::vector<Tensor>& tensors) const;

  std::filesystem::path folder_;
};

}  // namespace vdcores::testing
