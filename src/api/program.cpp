#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "api/device.h"
#include "api/recording.h"
#include "api/tensors.h"
#include "compiler/compiler.h"
#include "ops/linear/linear.h"
#include "trace/inspect.h"
#include "trace/timeline.h"

namespace vdcores::graph {
namespace {

/// Without strides, and with every row a sequence of its own where decode's attention can take them.
Variant usual_variant(const Recording& recording) {
  require(std::ranges::any_of(recording.arguments, &Argument::is_output), "the graph has no output");
  return {.mode = recording.attention_rows > kNarrowRows ? AttentionMode::kCausal : AttentionMode::kDecode};
}

void check_rules(const Schedule& schedule, const vdcores::Program& program) {
  for (const std::string& pattern : schedule.unmatched(program.nodes))
    refuse("schedule: [{}] matches no operator of the graph", pattern);
}

}  // namespace

class ProgramState {
 public:
  ProgramState(Device device, DeviceState& device_state, const Recording& recording,
               const Schedule& schedule);

  void run(const Tensors& tensors, const RunOptions& options, Timeline* timeline = nullptr);
  const Device& device() const { return device_; }
  const Recording& recording() const { return resident_->recording; }

 private:
  /// What a run in flight needs, even if the program is dropped.
  struct Resident {
    Recording recording;
    Tensor carried;
  };
  struct Compiled {
    VerifiedProgram program;
    std::shared_ptr<Executable> executable;
    TableLayout table;
    std::vector<AttentionPlan> plans;
  };

  Backend& backend() const { return *device_state_.backend; }
  const Compiled& compiled_for(const Variant& variant);
  const Tensor& find(const Tensors& tensors, const std::string& name, const Layout& declared) const;
  void check_place(const std::string& name, const Tensor& tensor) const;
  void check_output(const std::string& name, const Tensor& output, const Tensors& tensors) const;
  std::vector<AttentionSequence> check_sequences(const std::vector<Sequence>& sequences) const;
  bool should_split(const std::vector<AttentionSequence>& sequences) const;
  void write_indices(const Entry& entry, const Tensor& indices);

  Device device_;
  DeviceState& device_state_;
  Schedule schedule_;
  std::shared_ptr<Resident> resident_;
  std::vector<const Entry*> indices_, plain_constants_;
  int pages_ = INT32_MAX;  // of the smallest cache
  std::map<Variant, Compiled> variants_;
  const Compiled* usual_ = nullptr;
  StepTable table_;
};

ProgramState::ProgramState(Device device, DeviceState& device_state, const Recording& recording,
                           const Schedule& schedule)
    : device_(std::move(device)),
      device_state_(device_state),
      schedule_(schedule),
      resident_(std::make_shared<Resident>(Resident{recording})) {
  for (const Entry& entry : resident_->recording.entries) {
    if (entry.kind == Kind::kIndices) indices_.push_back(&entry);
    if (entry.kind != Kind::kConstant) continue;
    check_place(entry.name, entry.constant);
    if (entry.constant.form == Form::kPlain) plain_constants_.push_back(&entry);
    if (entry.constant.form == Form::kPaged) pages_ = std::min(pages_, entry.layout.rows / kPageRows);
  }
  if (recording.indices > 0) resident_->carried = device_.allocate(DType::kI32, 1, recording.indices);
  usual_ = &compiled_for(usual_variant(recording));
  check_rules(schedule, *usual_->program);
}

const ProgramState::Compiled& ProgramState::compiled_for(const Variant& variant) {
  if (const auto found = variants_.find(variant); found != variants_.end()) return found->second;
  const Expansion expansion = replay(recording(), backend().machine(), schedule_, variant);
  Compiled compiled{VerifiedProgram(vdcores::compile(expansion.graph)), nullptr, expansion.table};
  for (const auto& [shape, plan] : expansion.plans) compiled.plans.push_back(plan);
  compiled.executable = backend().load(compiled.program, [this](const vdcores::Tensor& tensor) {
    const auto named = recording().names.find(tensor.name);
    require(named != recording().names.end() || tensor.name == kCarriedIndices,
            "an operator declares the tensor '{}', and should take it as an input", tensor.name);
    return row_address(tensor.name == kCarriedIndices ? resident_->carried
                                                      : recording().entries[named->second].constant);
  });
  return variants_.emplace(variant, std::move(compiled)).first->second;
}

const Tensor& ProgramState::find(const Tensors& tensors, const std::string& name,
                                 const Layout& declared) const {
  const auto found = tensors.find(name);
  require(found != tensors.end(), "the run has no tensor for '{}'", name);
  const Tensor& tensor = found->second;
  require(tensor.form == Form::kPlain, "'{}' is packed or paged, which only a constant can be", name);
  require(tensor.dtype == declared.dtype && tensor.rows == declared.rows && tensor.cols == declared.cols,
          "'{}' is {} x {} of {}, but the graph has {} x {} of {}", name, tensor.rows, tensor.cols,
          name_of(tensor.dtype), declared.rows, declared.cols, name_of(declared.dtype));
  check_view(name, tensor);
  return tensor;
}

void ProgramState::check_place(const std::string& name, const Tensor& tensor) const {
  if (tensor.cuda_device != backend().cuda_device())
    refuse("'{}' is on {}, but the program is for {}; move it there", name, place_name(tensor.cuda_device),
           backend().description());
}

// The compiler takes different names for different memory.
void ProgramState::check_output(const std::string& name, const Tensor& output, const Tensors& tensors) const {
  require(!output.read_only, "the output '{}' is read-only", name);
  const auto check_apart = [&](const std::string& other_name, const Tensor& other) {
    require(&other == &output || !overlap(output, other), "the output '{}' overlaps '{}'", name, other_name);
  };
  for (const Argument& other : recording().arguments)
    check_apart(other.name, find(tensors, other.name, other.layout));
  for (const Entry* constant : plain_constants_) check_apart(constant->name, constant->constant);
}

std::vector<AttentionSequence> ProgramState::check_sequences(const std::vector<Sequence>& sequences) const {
  std::vector<AttentionSequence> checked;
  std::set<int32_t> appended_to;
  int64_t rows = 0;
  for (const auto& [count, position, pages] : sequences) {
    const size_t index = checked.size();
    require(count > 0 && position >= 0 && int64_t{position} + count <= std::ssize(pages) * kPageRows,
            "sequence {} has {} rows from position {}, but {} pages of {}", index, count, position,
            pages.size(), kPageRows);
    for (const int32_t page : pages)
      require(page >= 0 && page < pages_, "sequence {} has page {}, but a cache has {} pages", index, page,
              pages_);
    for (int page = position / kPageRows; page * kPageRows < position + count; ++page)
      require(appended_to.insert(pages[page]).second,
              "sequence {} appends to page {}, which the run appends to already", index, pages[page]);
    checked.push_back({count, position});
    rows += count;
  }
  require(rows == recording().attention_rows,
          "the run's sequences have {} rows, but the graph's attention has {}", rows,
          recording().attention_rows);
  return checked;
}

bool ProgramState::should_split(const std::vector<AttentionSequence>& sequences) const {
  return std::ranges::any_of(usual_->plans, [&](const AttentionPlan& plan) {
    return AttentionPlan::is_worth_splitting(plan.shape(), sequences, usual_->program->machine.cores,
                                             schedule_);
  });
}

// The host's indices go into the table. For the device's, the table points at their copy.
void ProgramState::write_indices(const Entry& entry, const Tensor& indices) {
  for (int index = 0, word = entry.first_index; index < indices.cols; ++index, ++word) {
    int32_t row = ~word;
    if (indices.cuda_device < 0) {
      std::memcpy(&row, row_address(indices) + index * sizeof row, sizeof row);
      require(row >= 0 && row < entry.index_limit, "'{}' has the index {}, but its table has {} rows",
              entry.name, row, entry.index_limit);
    }
    table_.set(word, row);
  }
  if (indices.cuda_device < 0) return;
  check_place(entry.name, indices);
  backend().copy_in_order(row_address(resident_->carried) + entry.first_index * sizeof(int32_t),
                          row_address(indices), row_bytes(indices));
}

void ProgramState::run(const Tensors& tensors, const RunOptions& options, Timeline* timeline) {
  DeviceState::Owners owners{resident_};
  for (const auto& [name, tensor] : tensors) {
    require(std::ranges::count(recording().arguments, name, &Argument::name) +
                    std::ranges::count(indices_, name, &Entry::name) >
                0,
            "the graph has no input or output '{}'", name);
    owners.push_back(tensor.owner);
  }
  Trace trace;
  Launch launch{.trace = timeline != nullptr ? &trace : nullptr};
  Variant variant;
  for (const Argument& argument : recording().arguments) {
    const Tensor& tensor = find(tensors, argument.name, argument.layout);
    check_place(argument.name, tensor);
    variant.strides.push_back(layout_of(argument.name, tensor).stride);
    if (argument.is_output) check_output(argument.name, tensor, tensors);
    launch.arguments.push_back(row_address(tensor));
  }
  if (std::ranges::max(variant.strides) == 0) variant.strides.clear();
  std::vector<AttentionSequence> sequences = check_sequences(options.sequences);
  if (const int rows = recording().attention_rows; rows > kNarrowRows || rows > std::ssize(sequences))
    variant.mode = AttentionMode::kCausal;
  variant.splits = should_split(sequences);

  const std::scoped_lock lock(device_state_.mutex);
  const Compiled& compiled = compiled_for(variant);
  device_state_.drain_to(Backend::kMaxInFlight - 1);
  backend().use_stream(options.stream);
  table_.reset(compiled.table);
  for (const Entry* entry : indices_) write_indices(*entry, find(tensors, entry->name, entry->layout));
  for (size_t index = 0; index < sequences.size(); ++index)
    sequences[index].pages = table_.append<int32_t>(options.sequences[index].pages);
  for (const AttentionPlan& plan : compiled.plans) plan.write(sequences, table_);
  launch.table = table_.words();
  backend().launch(compiled.executable, launch);
  device_state_.in_flight.push_back(std::move(owners));
  if (backend().cuda_device() < 0 || timeline != nullptr) device_state_.drain_to(0);
  if (timeline != nullptr) timeline->add(*compiled.program, launch.table, trace);
}

std::string Graph::inspect(const std::string& machine, const std::string& schedule,
                           const std::vector<int>& cores) const {
  const Schedule parsed = Schedule::parse(schedule);
  const VerifiedProgram program(vdcores::compile(
      replay(*recording_, Machine::named(machine), parsed, usual_variant(*recording_)).graph));
  check_rules(parsed, *program);
  return vdcores::inspect(*program, {}, cores);
}

Program Graph::compile(const Device& device, const std::string& schedule) const {
  Program program;
  program.state_ =
      std::make_shared<ProgramState>(device, *device.state_, *recording_, Schedule::parse(schedule));
  return program;
}

void Program::run(const Tensors& tensors, const RunOptions& options) const { state_->run(tensors, options); }

Tensors Program::operator()(Tensors tensors, const RunOptions& options) const {
  Tensors outputs;
  for (const auto& [name, layout, entry, is_output] : state_->recording().arguments) {
    if (!is_output) continue;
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
