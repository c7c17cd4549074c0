#include "checkpoint/stacked_experts.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/require.h"
#include "checkpoint/json_value.h"
#include "checkpoint/safetensors.h"

namespace vdcores {
namespace {

/// Where the rows of one such weight lie. A bias has a "row" for each element.
struct Stack {
  std::string before;  // the one tensor's name, or what comes before an expert's number
  std::string after;   // empty for one tensor
  int64_t experts = 0;
  int halves = 1, half = 0;  // gates and ups may share the tensor
  bool alternates = false, is_transposed = false;
  WeightFormat format = WeightFormat::kBf16;

  bool is_one_tensor() const { return after.empty(); }
  std::string tensor(int64_t expert) const {
    return is_one_tensor() ? before : fmt::format("{}{}{}", before, expert, after);
  }
  int step() const { return alternates ? halves : 1; }
};

/// Some rows of one expert, as they are stored.
struct StoredRows {
  std::string tensor;
  int64_t expert;
  int64_t all;    // of the tensor
  int64_t first;  // in the tensor
  int64_t count;  // up to the last that is wanted, with those in between
};

template <class T>
void append_rows(const std::vector<T>& from, int64_t rows, int step, std::vector<T>& to) {
  const int64_t width = std::ssize(from) / rows;
  for (int64_t row = 0; row < rows; row += step)
    to.insert(to.end(), from.begin() + row * width, from.begin() + (row + 1) * width);
}

std::string without_old_name(std::string name) {
  constexpr std::string_view kOld = ".block_sparse_moe.";
  const size_t at = name.find(kOld);
  return at == std::string::npos ? name : name.replace(at, kOld.size(), ".mlp.");
}

class StackedExperts final : public WeightSource {
 public:
  StackedExperts(std::shared_ptr<const Checkpoint> files, std::shared_ptr<WeightSource> weights)
      : files_(std::move(files)), weights_(std::move(weights)) {
    constexpr std::string_view kModule = ".experts.";
    std::map<std::string, int64_t> modules;  // and how many are stored one by one
    for (const std::string& name : files_->names()) {
      const size_t at = name.find(kModule);
      if (at == std::string::npos || is_never_read(name)) continue;
      uint16_t number = 0;
      const bool has_number =
          std::from_chars(&name[at + kModule.size()], name.data() + name.size(), number).ec == std::errc{};
      int64_t& count = modules[name.substr(0, at + kModule.size())];
      if (has_number) count = std::max<int64_t>(count, number + 1);
    }
    for (const auto& [module, count] : modules) {
      count > 0 ? add_one_by_one(module, count) : add_stacked(module);
      choose_formats(without_old_name(module));
      const std::string router = module.substr(0, module.size() - kModule.size()) + ".gate.weight";
      if (without_old_name(router) != router) old_names_[without_old_name(router)] = router;
    }
  }

  bool has_experts() const { return !stacks_.empty(); }

  bool contains(std::string_view name) const override {
    return stacks_.contains(name) || weights_->contains(stored_name(name));
  }
  std::vector<std::string> quantization() const override { return weights_->quantization(); }
  std::vector<std::string> notices() const override { return weights_->notices(); }

  WeightFormat format_of(std::string_view name) const override {
    const Stack* stack = find(name);
    return stack != nullptr ? stack->format : weights_->format_of(stored_name(name));
  }

  bool is_transposed(std::string_view name) const override {
    const Stack* stack = find(name);
    return stack != nullptr && stack->is_transposed;
  }

  void check(std::string_view name, int64_t rows, int64_t cols) const override {
    const Stack* stack = find(name);
    if (stack == nullptr) return weights_->check(stored_name(name), rows, cols);
    const int64_t all = is_bias(name) ? cols : rows, each = all / stack->experts;
    require(all % stack->experts == 0, "{}: has {} experts beside {}, and config.json another number",
            files_->path().string(), stack->experts, printable(stack->tensor(0)));
    if (!stack->is_one_tensor()) {
      for (int64_t expert = 0; expert < stack->experts; ++expert)
        is_bias(name) ? weights_->check(stack->tensor(expert), 1, each)
                      : weights_->check(stack->tensor(expert), each, cols);
    } else if (is_quantized(stack->before)) {
      weights_->check(stack->before, all * stack->halves, cols);
    } else {
      std::vector<int64_t> shape{stack->experts, each * stack->halves};
      if (!is_bias(name)) shape.insert(shape.end() - (stack->is_transposed ? 1 : 0), cols);
      files_->check_shape(stack->before, shape);
    }
  }

  void read_rows(std::string_view name, int64_t rows, int64_t cols, int64_t first_row, int64_t count,
                 bf16* out) const override {
    const Stack* stack = find(name);
    if (stack == nullptr) return weights_->read_rows(stored_name(name), rows, cols, first_row, count, out);
    if (is_bias(name)) count = rows = std::exchange(cols, 1);
    std::vector<bf16> read;
    each_expert(*stack, rows, first_row, count, [&](const StoredRows& stored) {
      read.resize(stored.count * cols);
      if (is_bias(name) && !stack->is_one_tensor()) {
        weights_->read_rows(stored.tensor, 1, stored.all, 0, 1, read.data());
      } else if (!stack->is_one_tensor() || is_quantized(stored.tensor)) {
        weights_->read_rows(stored.tensor, stored.all, cols, stored.first, stored.count, read.data());
      } else {
        read_plain(*stack, stored, cols, read.data());
      }
      for (int64_t row = 0; row < stored.count; row += stack->step())
        out = std::copy_n(&read[row * cols], cols, out);
    });
  }

  void read_codes(std::string_view name, WeightFormat format, int64_t rows, int64_t cols, int64_t first_row,
                  int64_t count, QuantizedRows& out) const override {
    const Stack* stack = find(name);
    if (stack == nullptr)
      return weights_->read_codes(stored_name(name), format, rows, cols, first_row, count, out);
    out = {};
    QuantizedRows read;
    each_expert(*stack, rows, first_row, count, [&](const StoredRows& stored) {
      weights_->read_codes(stored.tensor, format, stored.all, cols, stored.first, stored.count, read);
      append_rows(read.codes, stored.count, stack->step(), out.codes);
      append_rows(read.factors, stored.count, stack->step(), out.factors);
      append_rows(read.zeros, stored.count, stack->step(), out.zeros);
      append_rows(read.row_factors, stored.count, stack->step(), out.row_factors);
    });
  }

  void refuse_leftovers(const std::set<std::string>& used) const override {
    std::set<std::string> tensors;
    for (const std::string& name : used) {
      const Stack* stack = find(name);
      if (stack == nullptr) tensors.emplace(stored_name(name));
      for (int64_t expert = 0; stack != nullptr && expert < stack->experts; ++expert)
        tensors.insert(stack->tensor(expert));
    }
    weights_->refuse_leftovers(tensors);
  }

 private:
  static constexpr std::pair<const char*, const char*> kProjections[] = {
      {"gate_proj", "w1"}, {"up_proj", "w3"}, {"down_proj", "w2"}};

  static bool is_bias(std::string_view name) { return name.ends_with(".bias"); }
  bool is_quantized(const std::string& tensor) const {
    return weights_->format_of(tensor) != WeightFormat::kBf16;
  }

  const Stack* find(std::string_view name) const {
    const auto found = stacks_.find(name);
    return found == stacks_.end() ? nullptr : &found->second;
  }

  std::string_view stored_name(std::string_view name) const {
    const auto found = old_names_.find(name);
    return found == old_names_.end() ? name : found->second;
  }

  void add(const std::string& module, const char* projection, const char* kind, Stack stack) {
    stacks_[fmt::format("{}*.{}.{}", without_old_name(module), projection, kind)] = std::move(stack);
  }

  void add_one_by_one(const std::string& module, int64_t experts) {
    for (const auto& [projection, old_name] : kProjections) {
      const bool is_old = weights_->contains(fmt::format("{}0.{}.weight", module, old_name));
      for (const char* kind : {"weight", "bias"})
        add(module, projection, kind,
            {module, fmt::format(".{}.{}", is_old ? old_name : projection, kind), experts});
    }
  }

  void add_stacked(const std::string& module) {
    const bool is_gpt_oss = files_->contains(module + "gate_up_proj_bias");
    for (int place = 0; const auto& [projection, old_name] : kProjections) {
      const bool is_down = place++ == 2;
      const std::string tensor = module + (is_down ? "down_proj" : "gate_up_proj");
      const std::vector<int64_t>& shape =
          files_->tensor(files_->contains(tensor + "_blocks") ? tensor + "_blocks" : tensor).shape;
      require(shape.size() >= 3 && shape.front() > 0, "{}: tensor {} has shape {}, and no stack of experts",
              files_->path().string(), printable(tensor), shape);
      Stack stack{tensor + "_bias", "", shape.front(), is_down ? 1 : 2, is_down ? 0 : place - 1, is_gpt_oss};
      add(module, projection, "bias", stack);
      stack.before = tensor;
      stack.is_transposed = is_gpt_oss && !is_quantized(tensor);
      add(module, projection, "weight", stack);
    }
  }

  // The experts of a product are one weight. If their formats differ, all are read as bf16.
  void choose_formats(const std::string& module) {
    const auto stack_of = [&](const char* projection) {
      return &stacks_.at(fmt::format("{}*.{}.weight", module, projection));
    };
    for (const std::vector<Stack*>& product :
         {std::vector{stack_of("gate_proj"), stack_of("up_proj")}, std::vector{stack_of("down_proj")}}) {
      std::set<WeightFormat> found;
      for (const Stack* stack : product)
        for (int64_t expert = 0; expert < (stack->is_one_tensor() ? 1 : stack->experts); ++expert)
          found.insert(weights_->format_of(stack->tensor(expert)));
      for (Stack* stack : product) stack->format = found.size() == 1 ? *found.begin() : WeightFormat::kBf16;
    }
  }

  /// Calls `visit(stored)` for the experts that have some of these rows, of `rows` in all.
  template <class Visit>
  static void each_expert(const Stack& stack, int64_t rows, int64_t first, int64_t count, Visit visit) {
    const int64_t each = rows / stack.experts;
    for (const int64_t end = first + count; first < end; first = round_up(first + 1, each)) {
      const int64_t expert = first / each, row = first % each, wanted = std::min(each - row, end - first);
      const int64_t before = stack.is_one_tensor() ? expert * each * stack.halves : 0;
      visit(StoredRows{stack.tensor(expert), expert, stack.is_one_tensor() ? rows * stack.halves : each,
                       before + row * stack.step() + stack.half * (stack.alternates ? 1 : each),
                       (wanted - 1) * stack.step() + 1});
    }
  }

  void read_plain(const Stack& stack, const StoredRows& stored, int64_t cols, bf16* out) const {
    const SafetensorsFile& file = files_->file_of(stored.tensor);
    const StoredTensor& tensor = files_->tensor(stored.tensor);
    if (!stack.is_transposed) return file.read(tensor, stored.first * cols, stored.count * cols, out);
    const int64_t each = stored.all / stack.experts;
    std::vector<bf16> column(stored.count);
    for (int64_t col = 0; col < cols; ++col) {
      file.read(tensor, (stored.expert * cols + col) * each + stored.first % each, stored.count,
                column.data());
      for (int64_t row = 0; row < stored.count; row += stack.step()) out[row * cols + col] = column[row];
    }
  }

  std::shared_ptr<const Checkpoint> files_;
  std::shared_ptr<WeightSource> weights_;
  std::map<std::string, Stack, std::less<>> stacks_;
  std::map<std::string, std::string, std::less<>> old_names_;
};

}  // namespace

std::shared_ptr<WeightSource> with_stacked_experts(std::shared_ptr<const Checkpoint> files,
                                                   std::shared_ptr<WeightSource> weights) {
  auto stacked = std::make_shared<StackedExperts>(std::move(files), weights);
  return stacked->has_experts() ? stacked : weights;
}

}  // namespace vdcores
