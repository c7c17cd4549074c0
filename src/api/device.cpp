#include "api/device.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "api/group_rounding.h"
#include "api/tensors.h"
#include "base/require.h"
#include "ops/attention/plan.h"
#include "ops/backends/backends.h"
#include "ops/linear/linear.h"

namespace vdcores::graph {
namespace {

void check_copyable(const Backend& backend, const std::string& name, const Tensor& tensor) {
  check_view(name, tensor);
  require(tensor.form == Form::kPlain, "'{}' is packed or paged, and only a plain tensor can be copied",
          name);
  require(tensor.cuda_device < 0 || tensor.cuda_device == backend.cuda_device(),
          "'{}' is on {}, which {} cannot reach", name, place_name(tensor.cuda_device),
          backend.description());
}

template <class From, class To>
void convert(const std::vector<std::byte>& from, void* to) {
  const auto* first = reinterpret_cast<const From*>(from.data());
  std::transform(first, first + from.size() / sizeof(From), static_cast<To*>(to),
                 [](From value) { return To(value); });
}

/// Brings a row to the host, as `dtype`.
void read_row(Backend& backend, const Tensor& tensor, int64_t row, DType dtype, void* out) {
  thread_local std::vector<std::byte> raw;
  raw.resize(dtype == tensor.dtype ? 0 : row_bytes(tensor));
  void* to = raw.empty() ? out : raw.data();
  if (tensor.cuda_device < 0) {
    std::memcpy(to, row_address(tensor, row), row_bytes(tensor));
  } else {
    backend.download(to, row_address(tensor, row), row_bytes(tensor));
  }
  if (!raw.empty()) dtype == DType::kF32 ? convert<bf16, float>(raw, out) : convert<float, bf16>(raw, out);
}

/// Lets the packer of checkpoints read a user's tensors.
class TensorSource final : public WeightSource {
 public:
  TensorSource(Backend& backend, Tensors tensors) : backend_(backend), tensors_(std::move(tensors)) {}

  bool contains(std::string_view name) const override { return tensors_.contains(std::string(name)); }

  void check(std::string_view /*name*/, int64_t /*rows*/, int64_t /*cols*/) const override {}

  void read_rows(std::string_view name, int64_t /*rows*/, int64_t cols, int64_t first_row, int64_t count,
                 bf16* out) const override {
    const Tensor& tensor = tensors_.at(std::string(name));
    for (int64_t row = 0; row < count; ++row)
      read_row(backend_, tensor, first_row + row, DType::kBf16, out + row * cols);
  }

  void read_codes(std::string_view name, WeightFormat format, int64_t rows, int64_t cols, int64_t first_row,
                  int64_t count, QuantizedRows& out) const override {
    std::vector<bf16> values(count * cols);
    read_rows(name, rows, cols, first_row, count, values.data());
    require(std::ranges::all_of(values, [](bf16 value) { return std::isfinite(float{value}); }),
            "'{}' holds a number that is not finite, which {} cannot", name, FormatInfo::of(format).name);
    out = round_by_groups(format, values, static_cast<int>(cols));
  }

 private:
  Backend& backend_;
  Tensors tensors_;
};

/// A tensor that keeps its memory, and the back end that the memory needs.
template <class Memory>
Tensor owning(const std::shared_ptr<Backend>& backend, Memory memory, std::byte* data, const Layout& layout,
              Form form) {
  return {.data = data,
          .dtype = layout.dtype,
          .rows = layout.rows,
          .cols = layout.cols,
          .row_stride = layout.pitch() / layout.group / size_of(layout.dtype),
          .cuda_device = backend->cuda_device(),
          .form = form,
          .owner = std::make_shared<std::pair<std::shared_ptr<Backend>, Memory>>(backend, std::move(memory))};
}

Tensor zeros(const std::shared_ptr<Backend>& backend, const Layout& layout, Form form) {
  Buffer memory = backend->allocate(layout.bytes());
  std::byte* data = memory.get();
  return owning(backend, std::move(memory), data, layout, form);
}

/// A tensor does not know which devices' runs write it.
struct OpenDevices {
  std::mutex mutex;
  std::vector<std::weak_ptr<DeviceState>> states;
};

OpenDevices& open_devices() {
  static OpenDevices& all = *new OpenDevices;  // devices may outlive every static object
  return all;
}

}  // namespace

void order_stream_after_runs(int cuda_device, void* stream) {
  std::unique_lock lock(open_devices().mutex);
  const std::vector<std::weak_ptr<DeviceState>> states = open_devices().states;
  lock.unlock();
  for (const auto& known : states) {
    const std::shared_ptr<DeviceState> state = known.lock();
    if (!state || state->backend->cuda_device() != cuda_device) continue;
    const std::scoped_lock running(state->mutex);
    state->backend->use_stream(stream);
  }
}

Device DeviceState::wrap(std::unique_ptr<Backend> opened) {
  auto state = std::make_shared<DeviceState>(std::move(opened));
  const std::scoped_lock lock(open_devices().mutex);
  std::erase_if(open_devices().states, [](const auto& known) { return known.expired(); });
  open_devices().states.push_back(state);
  return Device(std::move(state));
}

DeviceState::~DeviceState() {
  try {
    drain_to(0);
  } catch (const std::exception&) {
    return;  // nobody is left to tell
  }
}

void DeviceState::drain_to(int runs) {
  try {
    for (; backend->in_flight() > runs; in_flight.pop_front()) backend->wait();
  } catch (const DeviceError&) {
    in_flight.clear();
    throw;
  }
}

DeviceWeights DeviceState::pack(const WeightSpecs& specs, const Tensors& parts) {
  for (const auto& [name, part] : parts) check_copyable(*backend, name, part);
  {
    const std::scoped_lock lock(mutex);
    drain_to(0);  // a run may be writing one
  }
  return DeviceWeights::load(specs, TensorSource(*backend, parts), *backend);
}

Device::Device(const std::string& name, int threads)
    : Device(DeviceState::wrap(open_device(name, threads, nullptr))) {}

std::string Device::description() const { return state_->backend->description(); }

int Device::cuda_device() const { return state_->backend->cuda_device(); }

void Device::synchronize() const {
  const std::scoped_lock lock(state_->mutex);
  state_->drain_to(0);
}

Tensor Device::allocate(DType dtype, int rows, int cols) const {
  check_shape("a new tensor", rows, cols);
  return zeros(state_->backend, {dtype, rows, cols}, Form::kPlain);
}

void Device::copy(const Tensor& from, const Tensor& to) const {
  Backend& backend = *state_->backend;
  check_copyable(backend, "from", from);
  check_copyable(backend, "to", to);
  require(from.rows == to.rows && from.cols == to.cols &&
              (from.dtype == DType::kI32) == (to.dtype == DType::kI32),
          "copy: {} x {} of {} cannot become {} x {} of {}", from.rows, from.cols, name_of(from.dtype),
          to.rows, to.cols, name_of(to.dtype));
  require(!to.read_only && !overlap(from, to), "copy: 'to' is read-only, or overlaps 'from'");
  synchronize();
  std::vector<std::byte> row(row_bytes(to));
  for (int index = 0; index < to.rows; ++index) {
    read_row(backend, from, index, to.dtype, to.cuda_device < 0 ? row_address(to, index) : row.data());
    if (to.cuda_device >= 0) backend.upload(row_address(to, index), row.data(), row_bytes(to));
  }
}

Tensor Device::upload(const Tensor& from, DType dtype) const {
  Tensor to = allocate(dtype, from.rows, from.cols);
  copy(from, to);
  return to;
}

Tensor Device::pack(const std::vector<Tensor>& parts, int runs) const {
  require(!parts.empty() && runs > 0, "pack: needs a part and a run, not {} and {}", parts.size(), runs);
  WeightSpec spec{.cols = parts.front().cols, .runs = runs};
  Tensors named;
  for (const Tensor& part : parts) {
    const std::string name = fmt::format("part {}", named.size());
    check_view(name, part);
    require(part.rows % runs == 0, "pack: '{}' has {} rows, which do not divide into {} runs", name,
            part.rows, runs);
    require(part.cols == spec.cols && part.cols % 16 == 0,
            "pack: '{}' has {} columns; all parts need the same multiple of 16", name, part.cols);
    require(part.dtype != DType::kI32, "pack: '{}' holds integers", name);
    spec.parts.push_back({name, part.rows});
    check_shape("the packed weight", spec.rows(), spec.cols);
    named[name] = part;
  }
  DeviceWeights weights = state_->pack({{"packed", spec}}, named);
  std::byte* data = weights.find("packed");
  return owning(state_->backend, std::move(weights), data, spec.layout(), Form::kPacked);
}

Tensor Device::pack_gated(const Tensor& gate, const Tensor& up) const {
  require(gate.rows == up.rows && gate.rows % kGateRun == 0,
          "pack_gated: 'gate' has {} rows and 'up' has {}; they must be the same multiple of {}", gate.rows,
          up.rows, kGateRun);
  Tensor packed = pack({gate, up}, gate.rows / kGateRun);
  packed.form = Form::kGated;
  return packed;
}

Tensor Device::kv_cache(int pages, int kv_heads, int head_dim) const {
  constexpr int kMostPages = 1 << 20, kMostHeads = 1024;
  require(pages > 0 && pages <= kMostPages && kv_heads > 0 && kv_heads <= kMostHeads,
          "kv_cache: takes 1 to {} pages and 1 to {} heads, not {} and {}", kMostPages, kMostHeads, pages,
          kv_heads);
  AttentionShape{kv_heads, kv_heads, head_dim}.check();
  return zeros(state_->backend, {DType::kBf16, pages * kPageRows, 2 * kv_heads * head_dim, kPageRows},
               Form::kPaged);
}

}  // namespace vdcores::graph
