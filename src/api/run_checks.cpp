#include "api/run_checks.h"

#include <algorithm>
#include <set>

#include "api/builder.h"
#include "api/tensors.h"
#include "base/require.h"

namespace vdcores::graph {
namespace {

const Tensor& find(const Tensors& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  require(found != tensors.end(), "the run has no tensor for '{}'", name);
  check_view(name, found->second);
  return found->second;
}

const Tensor& find(const Tensors& tensors, const std::string& name, const Layout& declared) {
  const Tensor& tensor = find(tensors, name);
  require(tensor.form == Form::kPlain, "'{}' is packed or paged, which only a constant can be", name);
  require(tensor.dtype == declared.dtype && tensor.rows == declared.rows && tensor.cols == declared.cols,
          "'{}' is {} x {} of {}, but the graph has {} x {} of {}", name, tensor.rows, tensor.cols,
          name_of(tensor.dtype), declared.rows, declared.cols, name_of(declared.dtype));
  return tensor;
}

// The compiler takes different names for different memory.
void check_apart(const char* kind, const std::string& name, const Tensor& written, const Tensors& others) {
  for (const auto& [other_name, other] : others)
    require(&other == &written || !overlap(written, other), "the {} '{}' overlaps '{}'", kind, name,
            other_name);
}

}  // namespace

RunChecks::RunChecks(const ir::Graph& graph, const Backend& backend)
    : backend_(backend), sequence_rows_(sequence_rows(graph)) {
  for (const ir::Node& node : graph.nodes) {
    if (node.is<ir::Input>()) arguments_.push_back({node.name, node.layout});
    if (node.is<ir::Indices>()) indices_.push_back({node.name, node.layout});
    if (node.is<ir::Gather>() && graph[node.inputs[1]].is<ir::Indices>()) {
      IndexInput& input = *std::ranges::find(indices_, graph[node.inputs[1]].name, &IndexInput::name);
      const int rows = graph[node.inputs[0]].layout.rows;
      int& limit = rows > 0 ? input.limit : input.limit_in_rows;
      limit = std::min(limit, std::abs(rows));
    }
    if (node.is<ir::DeltaRule>())
      blocks_ =
          std::min(blocks_ > 0 ? blocks_ : INT32_MAX, graph[node.inputs[ir::DeltaRule::kBlocks]].layout.rows);
    if (!node.is<ir::Constant, ir::State>()) continue;
    const bool is_state = node.is<ir::State>();
    const Tensor& tensor = is_state ? node.as<ir::State>()->tensor : node.as<ir::Constant>()->tensor;
    check_place(node.name, tensor);
    if (tensor.form == Form::kPlain) (is_state ? states_ : constants_)[node.name] = tensor;
    if (tensor.form == Form::kPaged)
      pages_ = std::min(pages_ > 0 ? pages_ : INT32_MAX, tensor.rows / kPageRows);
  }
  for (const ir::Output& output : graph.outputs) arguments_.push_back({output.name, output.layout, true});
  for (const auto& [name, state] : states_)
    for (const Tensors* others : {&states_, &constants_}) check_apart("state", name, state, *others);
}

void RunChecks::check_place(const std::string& name, const Tensor& tensor) const {
  if (tensor.cuda_device != backend_.cuda_device())
    refuse("'{}' is on {}, but the program is for {}; move it there", name, place_name(tensor.cuda_device),
           backend_.description());
}

int RunChecks::rows_of(const Tensors& tensors) const {
  for (const Argument& argument : arguments_)
    if (!argument.is_output && argument.layout.rows == kAnyRows) return find(tensors, argument.name).rows;
  for (const IndexInput& input : indices_)
    if (input.layout.cols == kAnyRows) return find(tensors, input.name).cols;
  return 1;
}

std::vector<int> RunChecks::check_tensors(const Tensors& tensors, int rows) const {
  for (const auto& [name, tensor] : tensors)
    require(std::ranges::count(arguments_, name, &Argument::name) +
                    std::ranges::count(indices_, name, &IndexInput::name) >
                0,
            "the graph has no input or output '{}'", name);
  for (const IndexInput& input : indices_) find(tensors, input.name, ir::with_rows(input.layout, rows));

  std::vector<int> strides;
  for (const Argument& argument : arguments_) {
    const Tensor& tensor = find(tensors, argument.name, ir::with_rows(argument.layout, rows));
    check_place(argument.name, tensor);
    strides.push_back(layout_of(argument.name, tensor).stride);
    check_apart(argument.is_output ? "output" : "input", argument.name, tensor, states_);
    if (!argument.is_output) continue;
    require(!tensor.read_only, "the output '{}' is read-only", argument.name);
    check_apart("output", argument.name, tensor, constants_);
    for (const Argument& other : arguments_)
      require(&other == &argument || !overlap(tensor, find(tensors, other.name)),
              "the output '{}' overlaps '{}'", argument.name, other.name);
  }
  return strides;
}

std::vector<AttentionSequence> RunChecks::check_sequences(const std::vector<Sequence>& sequences,
                                                          int rows) const {
  std::vector<AttentionSequence> checked;
  std::set<int32_t> appended_to, blocks;
  int64_t total = 0;
  for (const auto& [count, position, pages, block] : sequences) {
    const size_t index = checked.size();
    const int64_t room = pages_ > 0 ? std::ssize(pages) * kPageRows : INT32_MAX;
    require(count > 0 && position >= 0 && int64_t{position} + count <= room,
            "sequence {} has {} rows from position {}, but {} pages of {}", index, count, position,
            pages.size(), kPageRows);
    for (const int32_t page : pages)
      require(page >= 0 && page < pages_, "sequence {} has page {}, but a cache has {} pages", index, page,
              pages_);
    for (int page = position / kPageRows; pages_ > 0 && page * kPageRows < position + count; ++page)
      require(appended_to.insert(pages[page]).second,
              "sequence {} appends to page {}, which the run appends to already", index, pages[page]);
    require(blocks_ == 0 || (block > 0 && block < blocks_ && blocks.insert(block).second),
            "sequence {} has block {}, and needs one of its own from 1 to {}", index, block, blocks_ - 1);
    checked.push_back({.rows = count, .position = position, .block = block});
    total += count;
  }
  const int wanted = ir::with_rows({.rows = sequence_rows_}, rows).rows;
  require(total == wanted, "the run's sequences have {} rows, but the graph's attention has {}", total,
          wanted);
  return checked;
}

}  // namespace vdcores::graph
