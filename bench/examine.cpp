// The commands `inspect` and `trace`. See docs/tracing.md.
#include "examine.h"

#include <CLI/CLI.hpp>
#include <fstream>

#include "base/require.h"
#include "engine/examine.h"
#include "engine/speculation/config.h"
#include "graph/schedule.h"
#include "models/quantization.h"
#include "models/shapes.h"
#include "ops/backends/backends.h"

namespace vdcores::bench {
namespace {

constexpr int kLongest = 1 << 24;

/// The flags that both commands take.
class Command {
 public:
  Command(const std::string& name, const std::string& purpose) : app(purpose, "vdcores " + name) {
    const CLI::Range length(1, kLongest);
    app.add_option("--model", model, "A Hugging Face folder, or a shape such as llama-3.2-1b")->required();
    app.add_option("--batch", batch_, "Sequences that decode")
        ->check(CLI::Range(1, kMaxNumSeqs))
        ->capture_default_str();
    app.add_option("--context", context_, "Tokens in each of them")->check(length)->capture_default_str();
    app.add_option("--contexts", step.contexts, "An uneven batch, such as 16384,128,128")
        ->delimiter(',')
        ->check(length)
        ->excludes("--batch", "--context");
    app.add_option("--prefill", step.prefill, "A prompt of this length instead")
        ->check(length)
        ->excludes("--batch", "--context", "--contexts");
    app.add_option("--schedule", options.schedule, "Schedule options, or a schedule file");
    app.add_option("--kv-cache-dtype", options.kv_cache_dtype, "auto or fp8");
    app.add_flag("--deterministic", options.deterministic, "The same bits alone and in any batch");
    app.add_option_function<std::string>(
        "--speculative-config",
        [this](const std::string& json) { options.speculative_config = parse_speculative_config(json); },
        "A round with a full draft");
    app.add_option("--quantization", options.quantization, "How the weights are held")
        ->check(CLI::IsMember(Quantization::options()))
        ->capture_default_str();
    options.on_notice = [](const std::string& text) { fmt::print(stderr, "vdcores-bench: {}\n", text); };
  }

  /// Returns false if the flags ask only for help.
  bool parse(int argc, const char* const* argv) {
    try {
      app.parse(argc, argv);
    } catch (const CLI::Success& done) {
      app.exit(done);
      return false;
    } catch (const CLI::ParseError& error) {
      refuse("{}; see --help", error.what());
    }
    if (app.count("--contexts") == 0) step.contexts.assign(batch_, context_);
    return true;
  }

  CLI::App app;
  std::string model;
  StepCase step;
  EngineOptions options;

 private:
  int batch_ = 1;
  int context_ = 128;
};

/// Opened before the model loads, so that a bad path costs no time.
class OutputFile {
 public:
  OutputFile(const char* flag, std::string path) : flag_(flag), path_(std::move(path)) {
    if (*this) check(std::ofstream(path_, std::ios::app));
  }

  explicit operator bool() const { return !path_.empty(); }
  void write(const std::string& content) const {
    std::ofstream file(path_, std::ios::binary);
    check(file << content << std::flush);
  }

 private:
  void check(const std::ostream& file) const {
    require(file.good(), "{}: '{}' cannot be written", flag_, path_);
  }

  const char* flag_;
  std::string path_;
};

void inspect(int argc, const char* const* argv) {
  Command command("inspect", "Prints a step's program and its bytes and balance. It needs no GPU.");
  InspectOptions shown;
  std::string saved;
  command.app.add_option("--machine", shown.machine, "A card, such as h200 or rtx-pro-6000")
      ->capture_default_str();
  command.app.add_option("--core", shown.cores, "The cores to list, such as 0,131")
      ->delimiter(',')
      ->default_str("0");
  bool all_cores = false;
  command.app.add_flag("--all-cores", all_cores, "List every core")->excludes("--core");
  command.app.add_flag("--graph", shown.graph, "List the fused graph instead");
  command.app.add_option("--save-schedule", saved, "Write the schedule to this file");
  bool config = false;
  command.app.add_flag("--config", config, "Print the shape's config.json instead");
  if (!command.parse(argc, argv)) return;
  if (config) return fmt::print("{}\n", shape_config_text(command.model));

  if (all_cores) shown.cores.clear();
  fmt::print("{}", inspect_model(command.model, command.step, command.options, shown));
  if (!saved.empty()) Schedule::parse(command.options.schedule).save(saved);
}

void trace(int argc, const char* const* argv) {
  Command command("trace", "Records when each micro-op of a step waited and ran, and sums up by operator.");
  EngineOptions& options = command.options;
  std::string json_path, svg_path;
  PictureOptions view;
  command.app.add_option("--output", json_path, "Write JSON for ui.perfetto.dev to this file");
  command.app.add_option("--picture", svg_path, "Write an SVG to this file");
  command.app.add_option("--window", view.window_us, "Microseconds in the picture; by default, two layers")
      ->check(CLI::Range(0.001, 1e9))
      ->needs("--picture");
  command.app.add_option("--title", view.title, "The picture's title")->needs("--picture");
  command.app.add_option("--device", options.device, "auto, cpu, cuda or cuda:N")->capture_default_str();
  command.app.add_option("--threads", options.threads, "Threads of the CPU back end")
      ->check(CLI::Range(1, kMostCpuThreads));
  if (!command.parse(argc, argv)) return;

  const OutputFile json("--output", json_path), svg("--picture", svg_path);
  const graph::Profile profile = trace_model(command.model, command.step, options, view);
  fmt::print("{}", profile.summary);
  if (json) json.write(profile.perfetto_json);
  if (svg) svg.write(profile.svg);
}

}  // namespace

bool run_inspect_or_trace(int argc, const char* const* argv) {
  const std::string_view command = argc > 1 ? argv[1] : "";
  if (command == "inspect") inspect(argc - 1, argv + 1);
  if (command == "trace") trace(argc - 1, argv + 1);
  return command == "inspect" || command == "trace";
}

}  // namespace vdcores::bench
