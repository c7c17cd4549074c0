# vdcores_add_plugin(NAME HEADERS file... OPERATORS type...)
#
# Builds NAME.so: runtimes with these operators beside the built-in ones, for the CPU and, if this VDCores has
# CUDA, for its GPU architectures. Load it with vdcores::load_plugin, or name it in VDCORES_PLUGIN.
function(vdcores_add_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 plugin "" "" "HEADERS;OPERATORS")
  if(NOT plugin_HEADERS OR NOT plugin_OPERATORS OR plugin_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "Usage: vdcores_add_plugin(${name} HEADERS file... OPERATORS type...)")
  endif()
  list(JOIN plugin_OPERATORS ", " operators)
  set(includes "")
  foreach(header IN LISTS plugin_HEADERS)
    cmake_path(ABSOLUTE_PATH header)
    string(APPEND includes "#include \"${header}\"\n")
  endforeach()

  set(stem "${CMAKE_CURRENT_BINARY_DIR}/${name}_runtime")
  file(CONFIGURE OUTPUT "${stem}.cpp" @ONLY CONTENT [[
@includes@#include "ops/backends/plugin_runtime.h"

extern "C" const vdcores::Plugin* vdcores_plugin() {
  static const vdcores::Plugin plugin = vdcores::make_plugin<@operators@>();
  return &plugin;
}
]])
  add_library(${name} MODULE "${stem}.cpp")
  set_target_properties(${name} PROPERTIES PREFIX "")
  target_link_libraries(${name} PRIVATE vdcores::experimental)
  if(LINUX)
    # The host has a copy of the library too, and the two must not mix.
    target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  endif()

  get_target_property(nvcc_options vdcores::experimental VDCORES_NVCC_OPTIONS)
  if(NOT nvcc_options)
    return()
  endif()
  file(CONFIGURE OUTPUT "${stem}.cu" @ONLY CONTENT [[
@includes@#include "ops/backends/kernels.h"
#include "ops/general_registry.h"
#include "runtime/cuda/kernel.h"

using Handlers = vdcores::Joined<vdcores::GeneralHandlers, vdcores::TypeList<@operators@>>;

namespace vdcores {
gpu::Kernel plugin_kernel() {
  return {gpu::names_of(::Handlers{}), reinterpret_cast<const void*>(&gpu::virtual_cores<::Handlers>)};
}
}  // namespace vdcores
]])
  # nvcc is called directly, so that the project need not enable CUDA as a language.
  find_program(VDCORES_CCACHE ccache)
  add_custom_command(
    OUTPUT "${stem}.cu.o"
    COMMAND "$<$<BOOL:${VDCORES_CCACHE}>:${VDCORES_CCACHE}>" "${CUDAToolkit_NVCC_EXECUTABLE}"
            -std=c++20 -O3 -Xcompiler=-fPIC ${nvcc_options}
            "-I$<JOIN:$<TARGET_PROPERTY:${name},INCLUDE_DIRECTORIES>,;-I>"
            "-D$<JOIN:$<TARGET_PROPERTY:${name},COMPILE_DEFINITIONS>,;-D>"
            -MD -MT "${stem}.cu.o" -MF "${stem}.cu.d" -c "${stem}.cu" -o "${stem}.cu.o"
    DEPENDS "${stem}.cu"
    DEPFILE "${stem}.cu.d"
    COMMENT "Building the GPU kernel of ${name}"
    COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(${name} PRIVATE "${stem}.cu.o")
  target_compile_definitions(${name} PRIVATE VDCORES_PLUGIN_WITH_CUDA)
endfunction()
