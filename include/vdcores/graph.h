// Composes operators on matrices, compiles them into one program for a device, and runs it. See
// docs/graph-api.md. Whatever is refused throws `InputError`, naming the operator and the value.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "vdcores/dtype.h"
#include "vdcores/error.h"
#include "vdcores/functions.h"
#include "vdcores/plugin.h"

namespace vdcores::graph {

// Not part of the interface.
class Builder;
struct DeviceState;
class ProgramState;

/// In an input's shape: the rows, or the count of indices, that each run chooses.
inline constexpr int kAnyRows = -1;

/// How a tensor's elements are ordered. Only a `Device` makes the forms other than plain.
enum class Form : uint8_t { kPlain, kPacked, kGated, kPaged };

/// A view of a matrix, as in DLPack. A run needs each row to begin at a multiple of 16 bytes.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int rows = 0;
  int cols = 0;
  int64_t row_stride = 0;  ///< In elements; 0 stands for `cols`.
  int cuda_device = -1;    ///< -1 for host memory.
  bool read_only = false;
  Form form = Form::kPlain;
  std::shared_ptr<void> owner;  ///< If set, it is kept for as long as a graph or a run needs the data.
};

/// A CPU or a GPU. Copies share it, and any thread may use it.
class Device {
 public:
  /// "auto", "cpu", "cuda" or "cuda:N". On the CPU, 0 threads take one for each fast physical core.
  explicit Device(const std::string& name = "auto", int threads = 0);

  [[nodiscard]] std::string description() const;
  /// -1 for the CPU.
  [[nodiscard]] int cuda_device() const;

  /// Zeros, with rows padded as a run needs them.
  [[nodiscard]] Tensor allocate(DType dtype, int rows, int cols) const;
  /// Between plain tensors of the host or this device, and between bf16 and f32. It waits for all runs.
  void copy(const Tensor& from, const Tensor& to) const;
  [[nodiscard]] Tensor upload(const Tensor& from, DType dtype) const;

  /// Makes one weight for `linear` of the rows of `parts`, which alternate in `runs` equal runs.
  [[nodiscard]] Tensor pack(const std::vector<Tensor>& parts, int runs = 1) const;
  /// A weight with which `linear` gives silu(x gate^T) * (x up^T).
  [[nodiscard]] Tensor pack_gated(const Tensor& gate, const Tensor& up) const;
  /// Pages of 16 positions, for one `attention`.
  [[nodiscard]] Tensor kv_cache(int pages, int kv_heads, int head_dim) const;

  /// Waits for all runs, and throws `DeviceError` if one failed.
  void synchronize() const;

 private:
  friend struct DeviceState;
  friend class Graph;
  explicit Device(std::shared_ptr<DeviceState> state) : state_(std::move(state)) {}

  std::shared_ptr<DeviceState> state_;
};

/// A matrix in a graph. The default one stands for "none".
class Value {
 public:
  Value() = default;

  explicit operator bool() const { return builder_ != nullptr; }
  /// A side of -n is n times the rows that each run chooses.
  [[nodiscard]] int rows() const;
  [[nodiscard]] int cols() const;
  [[nodiscard]] std::string name() const;

 private:
  friend class Builder;
  std::shared_ptr<Builder> builder_;
  int id_ = -1;
};

/// The rows that one sequence has in a run of attention, `rope` or `delta_rule`. Sequences follow one another
/// from row 0.
struct Sequence {
  int rows = 1;
  int position = 0;            ///< Of its first row.
  std::vector<int32_t> pages;  ///< In order, up to the one that takes its last row.
  int block = 0;               ///< Its row of each `delta_rule`'s state, from 1 on.
};

struct RunOptions {
  void* stream = nullptr;  ///< A `cudaStream_t`.
  std::vector<Sequence> sequences;
};

/// Inputs and outputs by name.
using Tensors = std::map<std::string, Tensor>;

/// When each micro-op of a run waited and ran. See docs/tracing.md.
struct Profile {
  std::string summary;  ///< By operator: time, bytes, and stalls by cause.
  std::string perfetto_json;
  std::string svg;
};

/// A graph, compiled for one device.
class Program {
 public:
  /// Reads and writes the tensors where they lie. On a GPU it returns once the run is queued.
  void run(const Tensors& tensors, const RunOptions& options = {}) const;
  /// Allocates the outputs that `tensors` lacks, runs, waits, and returns all outputs.
  Tensors operator()(Tensors tensors, const RunOptions& options = {}) const;

  /// Runs, waits, and tells where the time went.
  [[nodiscard]] Profile trace(const Tensors& tensors, const RunOptions& options = {}) const;

  [[nodiscard]] Device device() const;

 private:
  friend class Graph;
  Program() = default;
  std::shared_ptr<ProgramState> state_;
};

class Graph {
 public:
  Graph();

  /// A tensor that each run is given. One of i32 holds indices, in one row.
  Value input(const std::string& name, DType dtype, int rows, int cols);
  /// A tensor that is the same in every run. It is not copied.
  Value constant(const std::string& name, const Tensor& tensor);
  /// A matrix for `linear` or `gather`, or a row such as a bias or a gain. `compile` makes a copy in bf16, so
  /// it can merge the weights of products that share their input. With the name of a format as
  /// `quantization`, such as "packed12", "fp8" or "int4", the copy of a matrix is rounded to that instead.
  Value weight(const std::string& name, const Tensor& tensor, const std::string& quantization = "none");
  /// A tensor that runs may change. The value is what it holds when a run begins.
  Value state(const std::string& name, const Tensor& tensor);
  /// Makes each run leave `value` in the tensor of `state`.
  void update(const Value& state, const Value& value);
  /// Stores `value` in the tensor that each run is given by this name. The default type is f32, or i32 for
  /// indices.
  void output(const std::string& name, const Value& value, std::optional<DType> dtype = {});

  /// A line for each node: as it was written, or once the passes have fused it.
  [[nodiscard]] std::string listing(bool fused = false, const std::string& schedule = "") const;
  /// The micro-ops of `cores`, and the bytes that each operator and core reads, on a machine that need not be
  /// here. `rows` is for a graph whose runs choose them.
  [[nodiscard]] std::string inspect(const std::string& machine = "h100", const std::string& schedule = "",
                                    const std::vector<int>& cores = {0}, int rows = 1) const;

  /// `schedule` is text or a file, as in docs/schedules.md. Later changes to the graph do not reach the
  /// program.
  [[nodiscard]] Program compile(const Device& device, const std::string& schedule = "") const;

 private:
  std::shared_ptr<Builder> builder_;
};

// Operators. The last argument names one in schedules, listings and errors; the default is like "linear_3".

/// In the order in which they apply. Up to 8 rows, all are one operator.
struct LinearOptions {
  Value rms_gain;  ///< If given, x is RMS-normed first.
  float eps = 1e-5F;
  Value bias;  ///< One row, in the order of the weight's rows.
  Value add;   ///< Of the result's shape.
};

/// x times the transpose of a packed constant.
Value linear(const Value& x, const Value& weight, const LinearOptions& options = {},
             const std::string& name = "");
/// a times b, or times its transpose. Both may be computed.
Value matmul(const Value& a, const Value& b, bool transpose_b = false, const std::string& name = "");

Value rms_norm(const Value& x, const Value& gain, float eps = 1e-5F, const std::string& name = "");
/// An RMS norm of each head, which is as wide as the gain.
Value head_norm(const Value& x, const Value& gain, float eps = 1e-5F, const std::string& name = "");
/// The same without a gain.
Value head_norm(const Value& x, int head_dim, float eps = 1e-5F, const std::string& name = "");
Value layer_norm(const Value& x, const Value& gain, const Value& bias = {}, float eps = 1e-5F,
                 const std::string& name = "");
/// Of each row.
Value softmax(const Value& x, const std::string& name = "");

struct RopeOptions {
  int head_dim = 0;  ///< 0 for twice the frequencies. The columns of a wider head that are left over stay.
  float scale = 1;   ///< Multiplies the cosines and sines.
};

/// Turns element i of each head with element i + n, by its row's position times the i-th of n frequencies.
Value rope(const Value& x, const std::vector<float>& frequencies, const RopeOptions& options = {},
           const std::string& name = "");

/// Multiplies a query by 1 + rate * ln(1 + floor(position / every)), as Ministral 3 does.
struct QueryGrowth {
  float rate = 0;
  int every = 1;
};

struct AttendOptions {
  int head_dim = 0;
  int window = 0;         ///< Positions that a token sees; 0 for all.
  float score_scale = 0;  ///< 0 for the inverse root of `head_dim`.
  Value sinks;            ///< One row: for each query head, a score that joins the softmax and has no value.
  QueryGrowth query_growth;
};

/// Causal attention, which appends the rows' keys and values to `cache`.
Value attend(const Value& q, const Value& k, const Value& v, const Value& cache, const AttendOptions& options,
             const std::string& name = "");

/// Other queries against the keys and values of `earlier`, a result of `attend`, with its window and scale.
Value attend_again(const Value& q, const Value& earlier, const std::string& name = "");

struct AttentionOptions {
  int heads = 0;
  int kv_heads = 0;
  int window = 0;  ///< Positions that a token sees; 0 for all.
  float rope_scale = 1;
  Value q_gain, k_gain;  ///< Of an RMS norm of each head; both or neither.
  float eps = 1e-5F;
  float score_scale = 0;
  Value sinks;  ///< Not together with the gains.
};

/// `head_norm`, `rope` and `attend` as one operator. For each KV head, `qkv` has its query heads, its key and
/// its value. `frequencies` is one row: radians per position for each pair.
Value attention(const Value& qkv, const Value& cache, const Value& frequencies,
                const AttentionOptions& options, const std::string& name = "");

/// The rows of `table` that `indices` names: an i32 input, or a result of `argmax` or `top_k`.
Value gather(const Value& table, const Value& indices, const std::string& name = "");
/// One row of i32: for each row of x, the first column at which it is largest.
Value argmax(const Value& x, const std::string& name = "");

struct TopK {
  Value values;  ///< In falling order. Of equal ones the first comes first, and NaN counts as minus infinity.
  Value columns;  ///< Of i32.
};

/// The k largest elements of each row.
TopK top_k(const Value& x, int k, const std::string& name = "");

/// A value or a number. A value with one row or one column stands for all of them.
struct Operand {
  Operand(Value matrix) : value(std::move(matrix)) {}  // NOLINT(google-explicit-constructor)
  Operand(float scalar) : number(scalar) {}            // NOLINT(google-explicit-constructor)

  Value value;
  float number = 0;
};

Value map(Function function, const Value& x, const std::string& name = "");
Value map(Function function, const Operand& a, const Operand& b, const std::string& name = "");
inline Value operator+(const Operand& a, const Operand& b) { return map(Function::kAdd, a, b); }
inline Value operator-(const Operand& a, const Operand& b) { return map(Function::kSubtract, a, b); }
inline Value operator*(const Operand& a, const Operand& b) { return map(Function::kMultiply, a, b); }
inline Value operator/(const Operand& a, const Operand& b) { return map(Function::kDivide, a, b); }

/// `if_true` where the condition is not zero. A comparison, such as `Function::kLess`, gives one or zero.
Value where(const Value& condition, const Operand& if_true, const Operand& if_false,
            const std::string& name = "");

/// The rows (axis 0) or columns (axis 1) from `begin` up to `end`.
Value slice(const Value& x, int axis, int begin, int end, const std::string& name = "");
/// A value for each of the widths, which repeat along the columns of x. So {64, 64} parts the even heads of
/// 64 from the odd ones.
std::vector<Value> split(const Value& x, const std::vector<int>& widths, const std::string& name = "");
Value concat(const std::vector<Value>& parts, int axis = 1, const std::string& name = "");
/// The same elements, row after row. One side may be -1, for what the other leaves.
Value reshape(const Value& x, int rows, int cols, const std::string& name = "");
Value transpose(const Value& x, const std::string& name = "");

/// Axis 1 or -1 leaves one column, and axis 0 or -2 one row.
Value reduce(Reduction reduction, const Value& x, int axis = 1, const std::string& name = "");

/// An operator of the plugin that is loaded.
Value call(const std::string& op, const std::vector<Value>& inputs, const std::vector<float>& parameters = {},
           const std::string& name = "");

}  // namespace vdcores::graph
