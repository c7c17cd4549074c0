// The commands `inspect` and `trace`. See docs/tracing.md.
#include "examine.h"

#include <CLI/CLI.hpp>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "base/require.h"
#include "engine/examine.h"
#include "graph/schedule.h"
#include "ops/backends/backends.h"

namespace vdcores::bench {
namespace {

constexpr int kMaxTokens = 1 << 24;

/// The flags that both commands take.
class Command {
 public:
  Command(const std::string& name, const std::string& purpose) : app(purpose, "vdcores " + name) {
    const CLI::Range length(1, kMaxTokens);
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
  std::string machine_name = "h100", saved;
  std::vector<int> cores = {0};
  command.app.add_option("--machine", machine_name, "A card, such as h200 or rtx-pro-6000")
      ->capture_default_str();
  command.app.add_option("--core", cores, "The cores to list, such as 0,131")
      ->delimiter(',')
      ->default_str("0");
  bool all_cores = false;
  command.app.add_flag("--all-cores", all_cores, "List every core")->excludes("--core");
  command.app.add_option("--save-schedule", saved, "Write the schedule to this file");
  if (!command.parse(argc, argv)) return;

  const Machine machine = Machine::named(machine_name);
  const Schedule schedule = Schedule::parse(command.options.schedule);
  if (all_cores) {
    cores.resize(schedule.narrowed(machine).cores);
    std::iota(cores.begin(), cores.end(), 0);
  }
  fmt::print("{}",
             inspect_step(open_model(command.model).config, command.step, machine, command.options, cores));
  if (!saved.empty()) schedule.save(saved);
}

/// The hub's cache keeps a model in models--OWNER--NAME/snapshots/REVISION.
std::string short_name(const std::string& model) {
  const std::filesystem::path folder = (std::filesystem::path(model) / "").parent_path();
  const std::string cached = folder.parent_path().parent_path().filename().string();
  return cached.starts_with("models--") ? cached.substr(cached.rfind("--") + 2) : folder.filename().string();
}

std::string title_of(const Command& command, const Backend& backend) {
  const auto& [contexts, prefill] = command.step;
  const std::string step =
      prefill > 0 ? fmt::format("prefill {}", prefill) : fmt::format("batch {}", contexts.size());
  const std::string& schedule = command.options.schedule;
  return fmt::format("{}, {}, {}{}{}", short_name(command.model), step, backend.description(),
                     schedule.empty() ? "" : ", ", schedule);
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

  const ModelSource model = open_model(command.model);
  std::unique_ptr<Backend> backend = open_device(options.device, options.threads, options.on_notice);
  const OutputFile json("--output", json_path), svg("--picture", svg_path);
  if (view.title.empty()) view.title = title_of(command, *backend);
  const Timeline timeline = trace_step(model, command.step, std::move(backend), options);
  fmt::print("{}\n{}", view.title, summary(timeline));
  if (json) json.write(perfetto_json(timeline));
  if (svg) svg.write(picture(timeline, view));
}

}  // namespace

bool run_inspect_or_trace(int argc, const char* const* argv) {
  const std::string_view command = argc > 1 ? argv[1] : "";
  if (command == "inspect") inspect(argc - 1, argv + 1);
  if (command == "trace") trace(argc - 1, argv + 1);
  return command == "inspect" || command == "trace";
}

}  // namespace vdcores::bench
