#include "runtime/cuda/host/kernel_compiler.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "base/heap.h"
#include "runtime/cpu/processors.h"
#include "runtime/cuda/host/device_headers.h"

namespace vdcores::gpu {
namespace {

constexpr int kMostAtOnce = 32;  // each takes a few hundred megabytes

// Device code includes only a few of these, and a header that host code shares may name the others.
constexpr std::string_view kStandardHeaders[] = {
    "algorithm", "array",  "atomic",   "bit",  "climits", "cmath",       "cstddef",     "cstdint", "cstring",
    "limits",    "memory", "optional", "span", "string",  "string_view", "type_traits", "utility", "vector"};

std::vector<std::string> options_for(const Nvrtc& nvrtc, KernelCompiler::Target target) {
  const std::vector<int> known = nvrtc.architectures();
  if (std::ranges::count(known, target.architecture) == 0) {
    // The driver finishes the PTX of an older architecture.
    const auto newer = std::ranges::upper_bound(known, target.architecture);
    require(newer != known.begin(), "NVRTC does not know sm_{}", target.architecture);
    target = {*(newer - 1), true};
  }
  // The suffix adds wgmma, which runs on no later card.
  const char* suffix = target.architecture == 90 && !target.as_ptx ? "a" : "";
  std::vector<std::string> options = {
      fmt::format("-arch={}_{}{}", target.as_ptx ? "compute" : "sm", target.architecture, suffix),
      "-std=c++20", "-default-device", "-ftz=true", "-Xptxas=-v"};
  const char* extra = std::getenv("VDCORES_NVRTC_OPTIONS");
  std::istringstream words(extra != nullptr ? extra : "");
  for (std::string word; words >> word;) options.push_back(word);
  return options;
}

/// The largest of the numbers that stand before `unit` in a log.
int most_of(std::string_view log, std::string_view unit) {
  int most = 0;
  for (size_t end = log.find(unit); end != log.npos; end = log.find(unit, end + 1)) {
    int number = 0;
    std::from_chars(log.data() + log.find_last_not_of("0123456789", end - 1) + 1, log.data() + end, number);
    most = std::max(most, number);
  }
  return most;
}

}  // namespace

KernelUsage KernelUsage::of(const CompiledCode& code) {
  return {most_of(code.log, " registers"), most_of(code.log, " bytes stack frame"),
          most_of(code.log, " bytes spill stores"),
          code.log.find("instructions are serialized") != std::string::npos};
}

KernelCompiler::KernelCompiler(const Nvrtc& nvrtc, Target target, Handlers handlers, KernelCache cache)
    : nvrtc_(nvrtc),
      handlers_(std::move(handlers)),
      cache_(std::move(cache)),
      headers_(device_headers().begin(), device_headers().end()),
      options_(options_for(nvrtc, target)),
      idle_processors_(std::min(cpu::available_threads(), kMostAtOnce)) {
  for (const std::string_view name : kStandardHeaders)
    headers_.push_back({name, "#include \"runtime/cuda/standard.cuh\"\n"});
  for (const SourceFile& header : handlers_.headers)
    if (!header.text.empty()) headers_.push_back(header);

  std::string setting = std::to_string(nvrtc.version());
  for (const std::string& option : options_) setting.append("\n").append(option);
  for (const SourceFile& header : headers_) setting.append("\n").append(header.name).append(header.text);
  setting_ = digest_of(setting);
}

KernelCompiler::~KernelCompiler() {
  cancelled_ = true;
  for (const auto& [source, kernel] : kernels_) kernel.wait();
}

std::string KernelCompiler::source_of(const KernelSpec& spec) const {
  std::string includes, types;
  for (const SourceFile& header : handlers_.headers)
    includes += fmt::format("#include \"{}\"\n", header.name);
  for (const std::string& name : spec.handlers)
    types += (types.empty() ? "::" : ", ::") + handlers_.type_of(name);
  return fmt::format(R"({}#include "runtime/cuda/kernel.h"

extern "C" __global__ void __launch_bounds__(vdcores::gpu::kThreads, 1)
{}(const __grid_constant__ vdcores::Frame frame) {{
  vdcores::gpu::run_block<vdcores::TypeList<{}>>(frame, {}, {});
}}
)",
                     includes, kEntry, types, spec.traced, spec.bulk_copies);
}

std::string KernelCompiler::source_of(const JobSpec& spec) {
  return fmt::format(R"(#include "{}"

extern "C" __global__ void {}(const {} job, int count) {{
  if (const int index = blockIdx.x * blockDim.x + threadIdx.x; index < count) job(index);
}}
)",
                     spec.header, kJobEntry, source_name_of(*spec.type));
}

std::shared_future<CompiledCode> KernelCompiler::begin(const std::string& source, bool is_urgent) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = kernels_.find(source); found != kernels_.end()) return found->second;
  const std::string key = digest_of(setting_ + source);
  if (std::optional<CompiledCode> cached = cache_.find(key)) {
    std::promise<CompiledCode> ready;
    ready.set_value(std::move(*cached));
    return kernels_[source] = ready.get_future();
  }
  compiling_.emplace_back(
      std::async(std::launch::async, [=, this] { return compile(source, key, is_urgent); }));
  return kernels_[source] = compiling_.back();
}

CompiledCode KernelCompiler::compile(const std::string& source, const std::string& key, bool is_urgent) {
  std::unique_lock waiting(mutex_);
  has_processor_.wait(waiting, [&] { return is_urgent || idle_processors_ > 0; });
  --idle_processors_;
  waiting.unlock();
  const std::unique_ptr<KernelCompiler, void (*)(KernelCompiler*)> turn(this, [](KernelCompiler* self) {
    const std::scoped_lock lock(self->mutex_);
    ++self->idle_processors_;
    self->has_processor_.notify_one();
  });
  if (cancelled_) return {};
  CompiledCode code = nvrtc_.compile(source, headers_, options_, cancelled_);
  try {
    cache_.store(key, code);
  } catch (const Error& error) {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(has_met_cache_problem_, true)) cache_problem_ = error.what();
  }
  give_back_freed_memory();
  return code;
}

bool KernelCompiler::is_busy() {
  const std::scoped_lock lock(mutex_);
  return !compiling_.empty();
}

void KernelCompiler::finish(const std::function<void(int done, int total)>& progress) {
  using namespace std::chrono_literals;
  std::unique_lock lock(mutex_);
  std::vector<std::shared_future<CompiledCode>> left = std::exchange(compiling_, {});
  lock.unlock();
  // Progress is also reported while nothing ends, so that its receiver can interrupt.
  for (const auto total = static_cast<int>(left.size()); !left.empty();) {
    left.front().wait_for(100ms);
    std::erase_if(left, [](const std::shared_future<CompiledCode>& kernel) {
      return kernel.wait_for(0s) == std::future_status::ready && (kernel.get(), true);
    });
    if (progress) progress(total - static_cast<int>(left.size()), total);
  }
}

std::string KernelCompiler::take_cache_problem() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(cache_problem_, {});
}

}  // namespace vdcores::gpu
