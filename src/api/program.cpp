// Compiles a user's graph for the rows, strides and sequences that its runs have, and launches it.

#include <algorithm>
#include <cstring>
#include <utility>

#include "api/builder.h"
#include "api/device.h"
#include "api/run_checks.h"
#include "api/tensors.h"
#include "compiler/compiler.h"
#include "compiler/graph/expand.h"
#include "compiler/graph/passes.h"
#include "models/quantization.h"
#include "ops/linear/linear.h"
#include "trace/inspect.h"
#include "trace/timeline.h"

namespace vdcores::graph {
namespace {

constexpr auto kCarriedIndices = "";  // no value can have this name

/// What only a run tells, and a program is compiled for.
struct Variant {
  StepShape shape;
  std::vector<int> strides;  // of the arguments, as in `Layout`; empty if none has one

  auto operator<=>(const Variant&) const = default;
};

// They change in place while the run goes on.
void check_recurrent_states(const ir::Graph& graph) {
  for (const ir::Node& rule : graph.nodes) {
    if (!rule.is<ir::DeltaRule>()) continue;
    const ir::Id state = rule.inputs[ir::DeltaRule::kBlocks];
    for (const ir::Node& other : graph.nodes)
      require(&other == &rule || std::ranges::count(other.inputs, state) == 0,
              "{}: nothing else may read or update '{}'", rule.name, graph[state].name);
  }
}

ir::Graph fused_graph(ir::Graph graph, const Schedule& schedule) {
  check_readers_of_formats(graph);
  // An operator may have taken a rearranged copy of a weight in its place, or a state itself.
  std::vector<ir::Id> roots;
  for (ir::Id id = 0; id < graph.size(); ++id)
    if (!graph[id].is<ir::Weight, ir::Copy>()) roots.push_back(id);
  for (const ir::Output& output : graph.outputs) roots.push_back(output.value);
  graph.keep(roots);
  check_recurrent_states(graph);
  passes::fuse(graph, schedule.fusions, schedule.rules);
  return graph;
}

/// Without strides, and with every row a sequence of its own where decode's attention can take them.
Variant usual_variant(const ir::Graph& graph, int rows) {
  require(!graph.outputs.empty() || std::ranges::any_of(graph.nodes, &ir::Node::is<ir::Update>),
          "the graph has no output");
  const bool is_wide = ir::with_rows({.rows = sequence_rows(graph)}, rows).rows > kNarrowRows;
  return {{rows, is_wide ? AttentionMode::kCausal : AttentionMode::kDecode}};
}

struct Lowered {
  VerifiedProgram program;
  StepFormat format;
  int carried_words = 0;  // for the index inputs, in order, and then for computed indices
};

Lowered lower(ir::Graph graph, const Machine& machine, const Schedule& schedule, const Variant& variant) {
  graph.set_rows(variant.shape.rows);
  auto stride = variant.strides.begin();
  const auto set_stride = [&](Layout& layout) { layout.stride = variant.strides.empty() ? 0 : *stride++; };
  int given_indices = 0;
  for (ir::Node& node : graph.nodes) {
    if (node.is<ir::Input>()) set_stride(node.layout);
    if (node.is<ir::Indices>()) given_indices += node.layout.cols;
  }
  for (ir::Output& output : graph.outputs) set_stride(output.layout);

  Expansion to(machine, schedule, variant.shape);
  const int carried_words = given_indices + graph.computed_indices(variant.shape.rows);
  if (carried_words > 0) to.carry_indices_in(kCarriedIndices, {DType::kI32, 1, carried_words}, given_indices);
  export_outputs(to.tasks, graph.outputs, expand(graph, to));
  return {VerifiedProgram(vdcores::compile(to.tasks)), std::move(to.format), carried_words};
}

void check_rules(const Schedule& schedule, const vdcores::Program& program) {
  for (const std::string& pattern : schedule.unmatched(program.nodes))
    refuse("schedule: [{}] matches no operator of the graph", pattern);
}

}  // namespace

class ProgramState {
 public:
  ProgramState(Device device, DeviceState& device_state, const Builder& builder, const Schedule& schedule);

  void run(const Tensors& tensors, const RunOptions& options, Timeline* timeline = nullptr);
  const Device& device() const { return device_; }
  const RunChecks& checks() const { return checks_; }

 private:
  /// What a run in flight needs, even if the program is dropped.
  struct Resident {
    std::shared_ptr<Backend> backend;
    ir::Graph graph;
    std::optional<DeviceWeights> weights;
    Tensors bound;  // all else that has a name
  };
  struct Compiled : Lowered {
    Tensor carried;
    std::shared_ptr<Executable> executable;
    uint64_t last_run = 0;
  };

  Backend& backend() const { return *device_state_.backend; }
  Compiled& compiled_for(const Variant& variant);
  void write_indices(const Tensors& tensors, const Compiled& compiled, int rows);

  Device device_;
  DeviceState& device_state_;
  Schedule schedule_;
  std::shared_ptr<Resident> resident_;
  RunChecks checks_;
  std::vector<AttentionShape> attention_shapes_;
  std::map<Variant, Compiled> variants_;
  uint64_t runs_ = 0;
  StepTable table_;
};

ProgramState::ProgramState(Device device, DeviceState& device_state, const Builder& builder,
                           const Schedule& schedule)
    : device_(std::move(device)),
      device_state_(device_state),
      schedule_(schedule),
      resident_(
          std::make_shared<Resident>(Resident{device_state.backend, fused_graph(builder.graph, schedule)})),
      checks_(resident_->graph, backend()) {
  const Variant usual = usual_variant(resident_->graph, 1);
  if (!builder.weights.empty())
    resident_->weights = device_state.pack(resident_->graph.weights(), builder.weights);
  for (ir::Node& node : resident_->graph.nodes) {
    if (node.is<ir::Weight>() && resident_->weights->kept_in_bf16().contains(node.name))
      node.as<ir::Weight>()->spec.format = WeightFormat::kBf16;
    if (const auto* constant = node.as<ir::Constant>()) resident_->bound[node.name] = constant->tensor;
    if (const auto* state = node.as<ir::State>()) resident_->bound[node.name] = state->tensor;
    if (auto* literal = node.as<ir::Literal>())
      resident_->bound[node.name] =
          device_.upload({literal->values.data(), DType::kF32, 1, node.layout.cols}, DType::kF32);
  }
  const Compiled& compiled = compiled_for(usual);
  check_rules(schedule, *compiled.program);
  for (const auto& [shape, plan] : compiled.format.attention) attention_shapes_.push_back(shape);
}

ProgramState::Compiled& ProgramState::compiled_for(const Variant& variant) {
  if (const auto found = variants_.find(variant); found != variants_.end()) return found->second;
  Compiled compiled{lower(resident_->graph, backend().machine(), schedule_, variant)};
  if (compiled.carried_words > 0) compiled.carried = device_.allocate(DType::kI32, 1, compiled.carried_words);
  compiled.executable = backend().load(compiled.program, [&](const vdcores::Tensor& tensor) {
    if (tensor.name == kCarriedIndices) return row_address(compiled.carried);
    if (const auto found = resident_->bound.find(tensor.name); found != resident_->bound.end())
      return row_address(found->second);
    std::byte* weight = resident_->weights ? resident_->weights->find(tensor.name) : nullptr;
    require(weight != nullptr, "an operator declares the tensor '{}', and should take it as an input",
            tensor.name);
    return weight;
  });
  // Runs that choose their rows could else fill the device with programs.
  constexpr size_t kMostVariants = 64;
  if (variants_.size() == kMostVariants)
    variants_.erase(
        std::ranges::min_element(variants_, {}, [](const auto& entry) { return entry.second.last_run; }));
  return variants_.emplace(variant, std::move(compiled)).first->second;
}

// The host's indices go into the table. For the device's, the table points at their copy.
void ProgramState::write_indices(const Tensors& tensors, const Compiled& compiled, int rows) {
  for (int word = 0; const RunChecks::IndexInput& input : checks_.indices()) {
    const Tensor& indices = tensors.at(input.name);
    const int64_t limit = std::min<int64_t>(input.limit, int64_t{input.limit_in_rows} * rows);
    if (indices.cuda_device >= 0) {
      checks_.check_place(input.name, indices);
      backend().copy_in_order(row_address(compiled.carried) + word * sizeof(int32_t), row_address(indices),
                              row_bytes(indices));
    }
    for (int index = 0; index < indices.cols; ++index, ++word) {
      int32_t row = ~word;
      if (indices.cuda_device < 0) {
        std::memcpy(&row, row_address(indices) + index * sizeof row, sizeof row);
        require(row >= 0 && row < limit, "'{}' has the index {}, but its table has {} rows", input.name, row,
                limit);
      }
      table_.set(word, row);
    }
  }
}

void ProgramState::run(const Tensors& tensors, const RunOptions& options, Timeline* timeline) {
  const int rows = checks_.rows_of(tensors);
  Variant variant{{rows}, checks_.check_tensors(tensors, rows)};
  if (std::ranges::count(variant.strides, 0) == std::ssize(variant.strides)) variant.strides.clear();
  std::vector<AttentionSequence> sequences = checks_.check_sequences(options.sequences, rows);
  if (std::ssize(sequences) > kNarrowRows ||
      std::ranges::any_of(sequences, [](const AttentionSequence& sequence) { return sequence.rows > 1; }))
    variant.shape.mode = AttentionMode::kCausal;
  if (schedule_.deterministic) variant.shape.mode = AttentionMode::kOrdered;
  const int cores = schedule_.cores > 0 ? schedule_.cores : backend().machine().cores;
  variant.shape.splits = std::ranges::any_of(attention_shapes_, [&](const AttentionShape& shape) {
    return AttentionPlan::is_worth_splitting(shape, sequences, cores, schedule_);
  });

  Trace trace;
  Launch launch{.trace = timeline != nullptr ? &trace : nullptr};
  for (const Argument& argument : checks_.arguments())
    launch.arguments.push_back(row_address(tensors.at(argument.name)));

  const std::scoped_lock lock(device_state_.mutex);
  Compiled& compiled = compiled_for(variant);
  compiled.last_run = ++runs_;
  device_state_.drain_to(Backend::kMaxInFlight - 1);
  backend().use_stream(options.stream);
  compiled.format.begin(table_);
  write_indices(tensors, compiled, rows);
  for (size_t index = 0; index < sequences.size(); ++index)
    sequences[index].pages = table_.append<int32_t>(options.sequences[index].pages);
  for (const auto& [shape, plan] : compiled.format.attention) plan.write(sequences, table_);
  compiled.format.write_rows(sequences, table_);
  launch.table = table_.words();
  backend().launch(compiled.executable, launch);
  DeviceState::Owners& owners = device_state_.in_flight.emplace_back();
  owners = {resident_, compiled.carried.owner};
  for (const auto& [name, tensor] : tensors) owners.push_back(tensor.owner);
  if (backend().cuda_device() < 0 || timeline != nullptr) device_state_.drain_to(0);
  if (timeline != nullptr) timeline->add(*compiled.program, launch.table, trace);
}

std::string Graph::listing(bool fused, const std::string& schedule) const {
  return ir::listing(fused ? fused_graph(builder_->graph, Schedule::parse(schedule)) : builder_->graph);
}

std::string Graph::inspect(const std::string& machine, const std::string& schedule,
                           const std::vector<int>& cores, int rows) const {
  check_shape("a run", rows, 1);
  const Schedule parsed = Schedule::parse(schedule);
  const Lowered lowered = lower(fused_graph(builder_->graph, parsed), Machine::named(machine), parsed,
                                usual_variant(builder_->graph, rows));
  check_rules(parsed, *lowered.program);
  return vdcores::inspect(*lowered.program, {}, cores);
}

Program Graph::compile(const Device& device, const std::string& schedule) const {
  Program program;
  program.state_ =
      std::make_shared<ProgramState>(device, *device.state_, *builder_, Schedule::parse(schedule));
  return program;
}

void Program::run(const Tensors& tensors, const RunOptions& options) const { state_->run(tensors, options); }

Tensors Program::operator()(Tensors tensors, const RunOptions& options) const {
  const int rows = state_->checks().rows_of(tensors);
  Tensors outputs;
  for (const auto& [name, declared, is_output] : state_->checks().arguments()) {
    if (!is_output) continue;
    const Layout layout = ir::with_rows(declared, rows);
    if (!tensors.contains(name)) tensors[name] = device().allocate(layout.dtype, layout.rows, layout.cols);
    outputs[name] = tensors[name];
  }
  run(tensors, options);
  device().synchronize();
  return outputs;
}

Profile Program::trace(const Tensors& tensors, const RunOptions& options) const {
  Timeline timeline;
  state_->run(tensors, options, &timeline);
  return {summary(timeline), perfetto_json(timeline), picture(timeline)};
}

Device Program::device() const { return state_->device(); }

}  // namespace vdcores::graph
