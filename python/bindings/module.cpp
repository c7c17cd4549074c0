// The module vdcores._core. Its Python signatures are in python/vdcores/_core.pyi.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "base/require.h"
#include "engine/engine_core.h"
#include "engine/speculation/config.h"
#include "vdcores/engine.h"

NB_MAKE_OPAQUE(std::vector<vdcores::PromptLogprob>)

namespace nb = nanobind;
using nb::literals::operator""_a;

namespace vdcores {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Python's integers have no bound. One that is too large is bad input, where nanobind would see a bad type.
template <class T = int>
T to_integer(nb::handle value, const char* field) {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid()) {
    PyErr_Clear();
    refuse("expected an integer for {}, not {}", field, nb::inst_name(value).c_str());
  }
  T result{};
  require(nb::try_cast(index, result), "an integer for {} is out of range", field);
  return result;
}

/// Token ids that are converted once, for many requests.
struct TokenList {
  std::vector<Token> tokens;
};

std::vector<Token> to_tokens(nb::handle values, const char* field) {
  if (nb::isinstance<TokenList>(values)) return nb::cast<const TokenList&>(values).tokens;
  std::vector<Token> tokens;
  for (const nb::handle value : values) {
    Token& token = tokens.emplace_back();
    if (!PyLong_CheckExact(value.ptr()) || !nb::try_cast(value, token))
      token = to_integer<Token>(value, field);
  }
  return tokens;
}

std::vector<std::vector<Token>> to_token_lists(nb::handle lists, const char* field) {
  std::vector<std::vector<Token>> tokens;
  for (const nb::handle list : lists) tokens.push_back(to_tokens(list, field));
  return tokens;
}

template <class T>
nb::ndarray<nb::numpy, T> to_numpy(std::vector<T> values, std::initializer_list<size_t> shape) {
  auto owned = std::make_unique<std::vector<T>>(std::move(values));
  const nb::capsule owner(owned.get(), [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return {owned.release()->data(), shape, owner};
}

using PythonMask = std::function<void(std::vector<Token>, nb::ndarray<nb::numpy, int32_t>)>;

TokenMask to_token_mask(PythonMask callback) {
  if (!callback) return nullptr;
  return [callback = std::move(callback)](std::span<const Token> generated, std::span<uint32_t> allowed) {
    const nb::gil_scoped_acquire gil;
    // Python gets an array of its own, since it may keep it.
    const auto words = to_numpy(std::vector<int32_t>(allowed.size()), {allowed.size()});
    try {
      callback({generated.begin(), generated.end()}, words);
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
      // Not what(), whose traceback would reach the client.
      throw Error(nb::repr(error.value()).c_str());
    }
    std::copy_n(words.data(), allowed.size(), allowed.begin());
  };
}

void construct(Engine* self, const std::string& model, std::string device, std::string quantization,
               std::string kv_cache_dtype, nb::handle max_model_len, nb::handle max_num_seqs,
               nb::handle max_num_batched_tokens, nb::handle kv_cache_tokens, double gpu_memory_utilization,
               bool enable_prefix_caching, nb::handle threads, nb::handle max_loras, nb::handle max_lora_rank,
               bool enable_lora, nb::handle tokenizer_size, std::string schedule, double device_timeout_s,
               bool poison_buffers, bool deterministic, const std::string& speculative_config,
               decltype(EngineOptions::on_progress) on_progress, decltype(EngineOptions::on_notice) on_notice,
               decltype(EngineOptions::on_compile) on_compile) {
  const EngineOptions options{
      .device = std::move(device),
      .quantization = std::move(quantization),
      .kv_cache_dtype = std::move(kv_cache_dtype),
      .max_model_len = to_integer(max_model_len, "max_model_len"),
      .max_num_seqs = to_integer(max_num_seqs, "max_num_seqs"),
      .max_num_batched_tokens = to_integer(max_num_batched_tokens, "max_num_batched_tokens"),
      .kv_cache_tokens = to_integer<int64_t>(kv_cache_tokens, "kv_cache_tokens"),
      .gpu_memory_utilization = gpu_memory_utilization,
      .enable_prefix_caching = enable_prefix_caching,
      .threads = to_integer(threads, "threads"),
      .max_loras = to_integer(max_loras, "max_loras"),
      .max_lora_rank = to_integer(max_lora_rank, "max_lora_rank"),
      .enable_lora = enable_lora,
      .tokenizer_size = to_integer(tokenizer_size, "tokenizer_size"),
      .schedule = std::move(schedule),
      .device_timeout_s = device_timeout_s,
      .poison_buffers = poison_buffers,
      .deterministic = deterministic,
      .speculative_config = parse_speculative_config(speculative_config),
      .on_progress = std::move(on_progress),
      .on_notice = std::move(on_notice),
      .on_compile = std::move(on_compile)};
  const nb::gil_scoped_release no_gil;
  new (self) Engine(model, options);
}

RequestId add(Engine& engine, nb::handle prompt_token_ids, nb::handle max_tokens, float temperature,
              nb::handle top_k, float top_p, float min_p, const std::optional<nb::int_>& seed,
              float repetition_penalty, float presence_penalty, float frequency_penalty,
              const nb::mapping& logit_bias, nb::handle top_logprobs, nb::handle stop_token_ids,
              bool ignore_eos, std::string adapter, PythonMask token_mask, std::string cache_salt,
              nb::handle priority, nb::handle min_tokens, nb::handle allowed_token_ids, nb::handle bad_words,
              nb::handle bad_words_ids, nb::handle begin_suppress_tokens, nb::handle prompt_logprobs) {
  SamplingParams sampling{.temperature = temperature,
                          .top_k = to_integer(top_k, "top_k"),
                          .top_p = top_p,
                          .min_p = min_p,
                          .repetition_penalty = repetition_penalty,
                          .presence_penalty = presence_penalty,
                          .frequency_penalty = frequency_penalty,
                          .top_logprobs = to_integer(top_logprobs, "top_logprobs"),
                          .stop_token_ids = to_tokens(stop_token_ids, "stop_token_ids"),
                          .ignore_eos = ignore_eos,
                          .min_tokens = to_integer(min_tokens, "min_tokens"),
                          .bad_words = to_token_lists(bad_words, "bad_words"),
                          .bad_words_ids = to_token_lists(bad_words_ids, "bad_words_ids"),
                          .begin_suppress_tokens = to_tokens(begin_suppress_tokens, "begin_suppress_tokens")};
  if (!allowed_token_ids.is_none())
    sampling.allowed_token_ids = to_tokens(allowed_token_ids, "allowed_token_ids");
  if (!prompt_logprobs.is_none()) sampling.prompt_logprobs = to_integer(prompt_logprobs, "prompt_logprobs");
  if (!max_tokens.is_none()) sampling.max_tokens = to_integer(max_tokens, "max_tokens");
  if (seed) sampling.seed = PyLong_AsUnsignedLongLongMask(seed->ptr());
  for (const nb::handle item : logit_bias.items()) {
    require(nb::try_cast(item[1], sampling.logit_bias[to_integer<Token>(item[0], "logit_bias")]),
            "the values of logit_bias must be numbers");
  }
  return engine.add({.prompt_token_ids = to_tokens(prompt_token_ids, "the prompt's token ids"),
                     .sampling = std::move(sampling),
                     .adapter = std::move(adapter),
                     .token_mask = to_token_mask(std::move(token_mask)),
                     .cache_salt = std::move(cache_salt),
                     .priority = to_integer(priority, "priority")});
}

nb::list logits(Engine& engine, nb::handle sequences, nb::handle rows_per_step,
                const std::vector<std::string>& adapters) {
  const auto tokens = to_token_lists(sequences, "a sequence's token ids");
  const int rows = to_integer(rows_per_step, "rows_per_step");
  std::vector<std::vector<float>> values;
  {
    const nb::gil_scoped_release no_gil;
    values = engine.logits(tokens, rows, adapters);
  }
  const size_t vocab_size = engine.info().vocab_size;
  nb::list arrays;
  for (size_t i = 0; i < values.size(); ++i) {
    arrays.append(to_numpy(std::move(values[i]), {tokens[i].size(), vocab_size}));
  }
  return arrays;
}

std::optional<const char*> finish_reason_of(const Output& output) {
  if (!output.finish_reason) return std::nullopt;
  switch (*output.finish_reason) {
    case FinishReason::kStop: return "stop";
    case FinishReason::kLength: return "length";
    case FinishReason::kCancelled: return "cancelled";
    case FinishReason::kError: break;
  }
  return "error";
}

using Pairs = std::vector<std::pair<Token, float>>;

Pairs to_pairs(const std::vector<TokenLogprob>& logprobs) {
  Pairs pairs;
  pairs.reserve(logprobs.size());
  for (const auto& [token, logprob] : logprobs) pairs.emplace_back(token, logprob);
  return pairs;
}

using PromptScores = std::vector<PromptLogprob>;

// One at a time, since a long prompt's millions of objects would hold the GIL for seconds.
nb::tuple prompt_score(const PromptScores& scores, size_t index) {
  if (index >= scores.size()) throw nb::index_error();
  return nb::make_tuple(scores[index].logprob, scores[index].rank, to_pairs(scores[index].top_logprobs));
}

void bind_results(nb::module_& module) {
  nb::class_<PromptScores>(module, "PromptScores").def("__getitem__", prompt_score);
  nb::class_<Output>(module, "Output")
      .def_ro("request_id", &Output::request_id)
      .def_ro("token", &Output::token)
      .def_ro("logprob", &Output::logprob)
      .def_prop_ro("top_logprobs", [](const Output& output) { return to_pairs(output.top_logprobs); })
      .def_ro("prompt_logprobs", &Output::prompt_logprobs)
      .def_prop_ro("finish_reason", finish_reason_of)
      .def_ro("error", &Output::error)
      .def_ro("device_fault", &Output::device_fault)
      .def_ro("cached_tokens", &Output::cached_tokens)
      .def_ro("drafted_tokens", &Output::drafted_tokens)
      .def_ro("accepted_tokens", &Output::accepted_tokens);
  nb::class_<ModelInfo>(module, "ModelInfo")
      .def_ro("vocab_size", &ModelInfo::vocab_size)
      .def_ro("max_model_len", &ModelInfo::max_model_len)
      .def_ro("max_num_seqs", &ModelInfo::max_num_seqs)
      .def_ro("max_num_batched_tokens", &ModelInfo::max_num_batched_tokens)
      .def_ro("kv_cache_tokens", &ModelInfo::kv_cache_tokens)
      .def_ro("max_loras", &ModelInfo::max_loras)
      .def_ro("max_lora_rank", &ModelInfo::max_lora_rank)
      .def_ro("eos_token_ids", &ModelInfo::eos_token_ids)
      .def_ro("device", &ModelInfo::device)
      .def_ro("weight_format", &ModelInfo::weight_format);
  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("running", &EngineStats::running)
      .def_ro("waiting", &EngineStats::waiting)
      .def_ro("pages_used", &EngineStats::pages_used)
      .def_ro("pages_free", &EngineStats::pages_free)
      .def_ro("pages_total", &EngineStats::pages_total)
      .def_ro("preemptions", &EngineStats::preemptions)
      .def_ro("device_faults", &EngineStats::device_faults)
      .def_ro("healthy", &EngineStats::healthy);
}

void bind_engine(nb::module_& module) {
  const EngineOptions options;
  const SamplingParams sampling;
  nb::class_<TokenList>(module, "TokenList").def("__init__", [](TokenList* self, nb::handle token_ids) {
    new (self) TokenList{to_tokens(token_ids, "the prompt's token ids")};
  });
  nb::class_<Engine>(module, "Engine")
      .def("__init__", construct, "model"_a, nb::kw_only(), "device"_a = options.device,
           "quantization"_a = options.quantization, "kv_cache_dtype"_a = "auto", "max_model_len"_a = 0,
           "max_num_seqs"_a = 0, "max_num_batched_tokens"_a = 0, "kv_cache_tokens"_a = 0,
           "gpu_memory_utilization"_a = options.gpu_memory_utilization,
           "enable_prefix_caching"_a = options.enable_prefix_caching, "threads"_a = 0, "max_loras"_a = 0,
           "max_lora_rank"_a = 0, "enable_lora"_a = false, "tokenizer_size"_a = 0, "schedule"_a = "",
           "device_timeout_s"_a = 0.0, "poison_buffers"_a = false, "deterministic"_a = false,
           "speculative_config"_a = "", "on_progress"_a = nb::none(), "on_notice"_a = nb::none(),
           "on_compile"_a = nb::none())
      .def("add", add, "prompt_token_ids"_a, nb::kw_only(), "max_tokens"_a = nb::none(),
           "temperature"_a = sampling.temperature, "top_k"_a = sampling.top_k, "top_p"_a = sampling.top_p,
           "min_p"_a = sampling.min_p, "seed"_a = nb::none(),
           "repetition_penalty"_a = sampling.repetition_penalty,
           "presence_penalty"_a = sampling.presence_penalty,
           "frequency_penalty"_a = sampling.frequency_penalty, "logit_bias"_a = nb::dict(),
           "top_logprobs"_a = 0, "stop_token_ids"_a = nb::tuple(), "ignore_eos"_a = false, "adapter"_a = "",
           "token_mask"_a = nb::none(), "cache_salt"_a = "", "priority"_a = 0, "min_tokens"_a = 0,
           "allowed_token_ids"_a = nb::none(), "bad_words"_a = nb::tuple(), "bad_words_ids"_a = nb::tuple(),
           "begin_suppress_tokens"_a = nb::tuple(), "prompt_logprobs"_a = nb::none())
      .def("cancel", &Engine::cancel, "request_id"_a)
      .def("set_paused", &Engine::set_paused, "request_id"_a, "paused"_a)
      .def("step", &Engine::step, WithoutGil())
      .def("has_work", &Engine::has_work)
      .def("load_adapter", &Engine::load_adapter, "name"_a, "folder"_a, WithoutGil())
      .def("unload_adapter", &Engine::unload_adapter, "name"_a)
      .def("adapters", &Engine::adapters)
      .def("logits", logits, "sequences"_a, "rows_per_step"_a, "adapters"_a = nb::tuple())
      .def("_draft_in_full", [](Engine& engine) { EngineCore::of(engine).force_accepts(kNone); })
      .def_prop_ro("info", &Engine::info, nb::rv_policy::copy)
      .def("stats", &Engine::stats);
}

}  // namespace

void bind_graph(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_reply(nb::module_& module);

}  // namespace vdcores

NB_MODULE(_core, module) {
  // An engine that a daemon thread still holds at exit is no leak.
  nb::set_leak_warnings(false);
  const nb::exception<vdcores::InputError> input_error(module, "InputError", PyExc_ValueError);
  const nb::exception<vdcores::DeviceError> device_error(module, "DeviceError", PyExc_RuntimeError);
  module.attr("MAX_TOP_LOGPROBS") = vdcores::kMaxTopLogprobs;
  vdcores::bind_results(module);
  vdcores::bind_engine(module);
  vdcores::bind_graph(module);
  vdcores::bind_kernels(module);
  vdcores::bind_reply(module);
}
