#include "runtime/cuda/host/nvrtc.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <sstream>

namespace vdcores::gpu {
namespace {

constexpr int kOldest = 12080;  // the first that knows every card

/// A major version's code loads on every driver of that major version.
struct Generation {
  int major, first_driver;
  const char* wheel;
};
constexpr Generation kGenerations[] = {{13, 580, "nvidia-cuda-nvrtc"}, {12, 525, "nvidia-cuda-nvrtc-cu12"}};

/// The empty one stands for the system's loader.
std::vector<std::filesystem::path> folders() {
  std::vector<std::filesystem::path> all;
  const char* listed = std::getenv("VDCORES_NVRTC_PATH");
  std::istringstream list(listed != nullptr ? listed : "");
  for (std::string folder; std::getline(list, folder, ':');) all.emplace_back(folder);
  all.emplace_back();
  const char* toolkit = std::getenv("CUDA_HOME");
  all.push_back(std::filesystem::path(toolkit != nullptr ? toolkit : "/usr/local/cuda") / "lib64");
  return all;
}

/// NVRTC opens this part of itself by its name alone, which the loader finds only if it is open already.
void open_builtins(const std::filesystem::path& folder, int version) {
  SharedLibrary(folder / fmt::format("libnvrtc-builtins.so.{}.{}", version / 1000, version % 1000 / 10));
}

}  // namespace

Nvrtc::Nvrtc(const SharedLibrary& library) : library_(library) {
  int (*get_version)(int*, int*) = library_["nvrtcVersion"];
  int major = 0, minor = 0;
  get_version(&major, &minor);
  version_ = major * 1000 + minor * 10;
}

Nvrtc Nvrtc::find(int driver_version) {
  const auto runs = [&](const Generation& one) {
    return driver_version == 0 || one.major <= driver_version / 1000;
  };
  const Generation* too_new = nullptr;
  for (const std::filesystem::path& folder : folders())
    for (const Generation& generation : kGenerations) {
      const SharedLibrary library(folder / fmt::format("libnvrtc.so.{}", generation.major));
      if (!library) continue;
      const Nvrtc found(library);
      if (found.version() < kOldest) continue;
      if (runs(generation)) return open_builtins(folder, found.version()), found;
      too_new = &generation;
    }

  const auto* usable = std::ranges::find_if(kGenerations, runs);
  const auto remedy = [&] { return fmt::format("`pip install '{}>=12.8'`", usable->wheel); };
  if (too_new == nullptr && usable != std::end(kGenerations))
    refuse(
        "NVRTC 12.8 or newer, which compiles the kernels, was not found; {}, or set CUDA_HOME to a toolkit "
        "or "
        "VDCORES_NVRTC_PATH to its folder",
        remedy());
  const Generation& needed = too_new != nullptr ? *too_new : kGenerations[0];
  refuse("the NVIDIA driver supports CUDA {}.{}, and NVRTC {} needs driver {} or newer; update the driver{}",
         driver_version / 1000, driver_version % 1000 / 10, needed.major, needed.first_driver,
         usable != std::end(kGenerations) ? ", or " + remedy() : "");
}

std::vector<int> Nvrtc::architectures() const {
  int (*get_count)(int*) = library_["nvrtcGetNumSupportedArchs"];
  int (*get_all)(int*) = library_["nvrtcGetSupportedArchs"];
  int count = 0;
  get_count(&count);
  std::vector<int> all(count);
  get_all(all.data());
  return all;
}

CompiledCode Nvrtc::compile(const std::string& source, std::span<const SourceFile> headers,
                            std::vector<std::string> options, const std::atomic<bool>& cancelled) const {
  using Texts = const char* const*;
  int (*create)(void**, const char*, const char*, int, Texts, Texts) = library_["nvrtcCreateProgram"];
  int (*destroy)(void**) = library_["nvrtcDestroyProgram"];
  int (*ask_between_phases)(void*, int (*)(void*, void*), const void*) = library_["nvrtcSetFlowCallback"];
  int (*run)(void*, int, Texts) = library_["nvrtcCompileProgram"];
  const char* (*explain)(int) = library_["nvrtcGetErrorString"];

  // The driver's cache would keep the assembler's report from us.
  if (version_ >= 12090) options.emplace_back("--no-cache");
  std::vector<const char*> names, texts, words;
  for (const SourceFile& header : headers)
    names.push_back(header.name.data()), texts.push_back(header.text.data());
  for (const std::string& option : options) words.push_back(option.c_str());

  void* program = nullptr;
  int status = create(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(),
                      names.data());
  require(status == 0, "NVRTC cannot start: {}", explain(status));
  const std::unique_ptr<void*, decltype(destroy)> owner(&program, destroy);
  ask_between_phases(
      program, [](void* flag, void* /*reserved*/) { return *static_cast<std::atomic<bool>*>(flag) ? 1 : 0; },
      &cancelled);
  status = run(program, static_cast<int>(words.size()), words.data());

  const auto result = [&](const std::string& kind) {
    int (*get_size)(void*, size_t*) = library_[("nvrtcGet" + kind + "Size").c_str()];
    int (*get)(void*, char*) = library_[("nvrtcGet" + kind).c_str()];
    size_t size = 0;
    get_size(program, &size);
    std::string bytes(size, '\0');
    if (size > 0) get(program, bytes.data());
    return bytes;
  };
  CompiledCode code{.log = result("ProgramLog").c_str()};  // NOLINT(readability-redundant-string-cstr)
  require(status == 0,
          "a GPU kernel does not compile ({}). In an operator's header, what only the host runs belongs "
          "inside `#if VD_HOST`.\n{}",
          explain(status), code.log);
  code.image = result("CUBIN");
  if (code.image.empty()) code.image = result("PTX");
  return code;
}

}  // namespace vdcores::gpu
