// The one form of a computation. Families, the C++ API and Python all build it, and the passes of
// compiler/graph rewrite it. A node is plain data: an operator with its attributes, and its inputs.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "graph/tiling.h"
#include "graph/weight_spec.h"
#include "ops/experts/node.h"
#include "ops/recurrent/node.h"
#include "vdcores/graph.h"

namespace vdcores::ir {

/// A node's place in its graph.
using Id = int;
/// An optional input that is not given.
constexpr Id kAbsent = -1;

// Leaves.

/// A tensor that each run is given.
struct Input {
  static constexpr auto kName = "input";
};
/// Row numbers that each run is given in its step table, such as tokens.
struct Indices {
  static constexpr auto kName = "indices";
};
/// Memory that runs only read. Without data, the engine binds it by name.
struct Constant {
  static constexpr auto kName = "constant";
  graph::Tensor tensor;
};
/// Memory that runs also write, such as a KV cache. Without data, the engine keeps it for each sequence.
struct State {
  static constexpr auto kName = "state";
  graph::Tensor tensor;
};
/// Stored tensors that are packed when the graph is loaded, so that passes may still rearrange them.
struct Weight {
  static constexpr auto kName = "weight";
  WeightSpec spec;
};
/// One row of numbers that the graph itself holds.
struct Literal {
  static constexpr auto kName = "literal";
  std::vector<float> values;
};

// Operators. Those with several kinds of input name their places.

/// add + gate(rms_norm(x, gain) weight^T + bias), where all but x and the weight are optional.
struct Linear {
  static constexpr auto kName = "linear";
  enum Place : uint8_t {
    kX,
    kWeight,
    kGain,
    kBias,
    kAdd,
    kNextGain,  // gives two more results: y times this gain, and the sums of y's squares
    kSquares,   // those sums, where x is the other of those results
    kDownPool,  // adapters' A and B
    kUpPool,
    kPlaces
  };
  float eps = 0;
  bool gate = false;               // silu(gate) * up, where runs of the weight's rows alternate between them
  bool takes_adapters = false;     // true for the products of a model's layers
  std::optional<WideTiling> wide;  // set by `choose_tiles`
  bool gelu = false;               // by tanh, in place of the gate's silu
};
/// Paged causal attention. It first norms and rotates the queries and keys, and appends to the cache.
struct Attention {
  static constexpr auto kName = "attention";
  enum Place : uint8_t { kQkv, kCache, kFrequencies, kQGain, kKGain, kSinks, kPlaces };
  int heads = 0;
  int kv_heads = 0;
  int window = 0;  // 0 for all positions
  float rope_scale = 1;
  float eps = 0;
  float score_scale = 0;  // 0 for the inverse root of a head's size
  graph::QueryGrowth query_growth;
  bool fp8_cache = false;      // which is then half as wide
  bool norms_values = false;   // each head of them, without a gain
  bool key_is_value = false;   // before either is normed, so the input has no values
  bool gated = false;          // each query head is followed by a gate, whose sigmoid multiplies its result
  bool lends_cache = false;    // its second result is the cache with the new keys and values
  bool borrows_cache = false;  // its cache is such a result, and its input only queries
};
struct Matmul {
  static constexpr auto kName = "matmul";
  bool transpose_b = false;
};
struct RmsNorm {
  static constexpr auto kName = "rms_norm";
  float eps = 0;
};
/// (rms_norm(x, gain) + add) * factor, where the factor is one number, and optional.
struct AddNorm {
  static constexpr auto kName = "add_norm";
  enum Place : uint8_t { kX, kGain, kAdd, kFactor };
  float eps = 0;
};
/// The RMS norms of several values, side by side. Each value is followed by its gain.
struct JoinedNorms {
  static constexpr auto kName = "joined_norms";
  float eps = 0;
};
/// An RMS norm of each head, which is as wide as the gain.
struct HeadNorm {
  static constexpr auto kName = "head_norm";
  float eps = 0;
};
struct LayerNorm {
  static constexpr auto kName = "layer_norm";
  float eps = 0;
};
struct Softmax {
  static constexpr auto kName = "softmax";
};
/// Rotates each head of the first input by its row's position times the frequencies of the second.
struct Rope {
  static constexpr auto kName = "rope";
  int head_dim = 0;
  float scale = 1;
};
/// For each row of the first input, the row before it in its sequence. The second keeps it between steps.
struct Previous {
  static constexpr auto kName = "previous";
  int most_drafts = 0;  // of a sequence in one step; the state has a row more for each
};
struct Gather {
  static constexpr auto kName = "gather";
};
struct Argmax {
  static constexpr auto kName = "argmax";
};
/// Its second result is the columns.
struct TopK {
  static constexpr auto kName = "top_k";
  int k = 0;
};
struct Map {
  static constexpr auto kName = "map";
  Function function{};
  float number = 0;  // stands for an absent input
};
struct Where {
  static constexpr auto kName = "where";
  float if_true = 0, if_false = 0;  // stand for absent inputs
};
struct Reduce {
  static constexpr auto kName = "reduce";
  Reduction reduction{};
  int axis = 0;
};
/// Along axis 1, it takes the span of each of `runs` equal runs of columns.
struct Slice {
  static constexpr auto kName = "slice";
  int axis = 0;
  Span span;
  int runs = 1;
};
/// Along axis 1, each input is cut into `runs` equal runs of columns, and the inputs' runs alternate.
struct Concat {
  static constexpr auto kName = "concat";
  int axis = 0;
  int runs = 1;
};
struct Reshape {
  static constexpr auto kName = "reshape";
  int cols = 0;
};
struct Transpose {
  static constexpr auto kName = "transpose";
};
struct Copy {
  static constexpr auto kName = "copy";
};
/// Stores a value in a `State`, once the `Copy` through which all others read that state has been made.
struct Update {
  static constexpr auto kName = "update";
  enum Place : uint8_t { kState, kCopy, kValue };
};
/// An operator of the plugin.
struct Call {
  static constexpr auto kName = "call";
  std::string op;
  std::vector<float> parameters;
};
/// A further result of its input. Result 0 is the input itself.
struct Result {
  static constexpr auto kName = "result";
  int index = 0;
};

using Op = std::variant<Input, Indices, Constant, State, Weight, Literal, Linear, Experts, Attention, Matmul,
                        RmsNorm, AddNorm, JoinedNorms, HeadNorm, LayerNorm, Softmax, Rope, Previous,
                        DeltaRule, Gather, Argmax, TopK, Map, Where, Reduce, Slice, Concat, Reshape,
                        Transpose, Copy, Update, Call, Result>;

/// Where and when a node's operators run, if `set_apart` has an opinion.
struct Placement {
  Span cores;                // unless the schedule names some; empty for all
  bool joins_phase = false;  // that of the operator before it
  bool fills_wait = false;   // between the two products of the next `Experts`

  // Of `Experts`.
  Span norm_cores;
  std::vector<int> idle_cores;  // that have nothing to do while the router runs
};

struct Node {
  std::string name;
  Op op;
  std::vector<Id> inputs;
  /// A side of -n is n times the rows of the run. Of a computed value, the type says only whether it holds
  /// integers.
  Layout layout;
  Placement placement = {};

  template <class... Ops>
  bool is() const {
    return (std::holds_alternative<Ops>(op) || ...);
  }
  /// Null for another operator.
  template <class Wanted>
  Wanted* as() {
    return std::get_if<Wanted>(&op);
  }
  template <class Wanted>
  const Wanted* as() const {
    return std::get_if<Wanted>(&op);
  }

  const char* op_name() const;
  /// Whether it lies in memory before a run, in a type and layout of its own.
  bool is_external() const { return is<Input, Constant, State, Weight, Literal>(); }
  bool is_constant() const { return is<Constant, Weight, Literal>(); }
  bool follows_rows() const { return layout.rows < 0 || layout.cols < 0; }
  graph::Form form() const;
  WeightFormat format() const { return is<Weight>() ? as<Weight>()->spec.format : WeightFormat::kBf16; }
};

struct Output {
  std::string name;
  Id value = kAbsent;
  Layout layout;
};

struct Graph {
  std::vector<Node> nodes;  // each after its inputs
  std::vector<Output> outputs;
  /// A family's graph. Its sums may pass through bf16, and it is placed for bandwidth.
  bool is_model = false;

  Node& operator[](Id id) { return nodes[id]; }
  const Node& operator[](Id id) const { return nodes[id]; }
  Id size() const { return static_cast<Id>(nodes.size()); }
  Id add(Node node);

  /// Keeps only these nodes and what they need, and puts each after its inputs. Ids change.
  void keep(std::span<const Id> roots);
  void keep_outputs();
  /// Fixes every side that follows the rows of the run.
  void set_rows(int rows);

  WeightSpecs weights() const;
  /// How many indices its gathers take from values that the same run computes.
  int computed_indices(int rows) const;
};

/// `layout` in a run of so many rows.
Layout with_rows(Layout layout, int rows);

/// A line for each node and output, such as "h: rows x 64 = linear(x, w, bias=b)".
std::string listing(const Graph& graph);

/// "a.x+y.b" for "a.x.b" and "a.y.b".
std::string joined_name(std::span<const std::string> names);

/// The names of `Function` and `Reduction`, in the order of their enumerators.
std::span<const char* const> function_names();
std::span<const char* const> reduction_names();

}  // namespace vdcores::ir
