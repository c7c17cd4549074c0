# vdcores_add_plugin(NAME [HEADERS file... OPERATORS type...] [SOURCES file... FAMILIES function...])
#
# Builds NAME.so: these operators compiled for the CPU, and the text of their headers for a GPU's kernels.
# HEADERS lists each as the others include it. SOURCES define the functions that return a model family each.
# Load it with vdcores::load_plugin, or name it in VDCORES_PLUGIN.
function(vdcores_add_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 plugin "" "" "HEADERS;OPERATORS;SOURCES;FAMILIES")
  if(NOT ((plugin_HEADERS AND plugin_OPERATORS) OR (plugin_SOURCES AND plugin_FAMILIES)) OR plugin_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR
      "Usage: vdcores_add_plugin(${name} [HEADERS file... OPERATORS type...] [SOURCES file... FAMILIES function...])")
  endif()
  set(declarations "")
  set(families "")
  foreach(family IN LISTS plugin_FAMILIES)
    string(APPEND declarations "vdcores::graph::Family ${family}();\n")
    string(APPEND families "${family}(), ")
  endforeach()
  list(JOIN plugin_OPERATORS ", " operators)
  set(includes "")
  set(sources "")
  foreach(header IN LISTS plugin_HEADERS)
    cmake_path(ABSOLUTE_PATH header NORMALIZE OUTPUT_VARIABLE path)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
    file(READ "${path}" text)
    string(ASCII 239 187 191 byte_order_mark)
    string(REPLACE "${byte_order_mark}" "" text "${text}")
    string(APPEND includes "#include \"${path}\"\n")
    string(APPEND sources "      {\"${header}\", R\"vdcores(#line 1 \"${path}\"\n${text})vdcores\"},\n")
  endforeach()

  set(source "${CMAKE_CURRENT_BINARY_DIR}/${name}_plugin.cpp")
  file(CONFIGURE OUTPUT "${source}" @ONLY CONTENT [[
@includes@#include "plugin/entry.h"

@declarations@
extern "C" const vdcores::Plugin* vdcores_plugin() {
  static const vdcores::Plugin plugin = vdcores::make_plugin<@operators@>({
@sources@  }, {@families@});
  vdcores::adopt_plugin(plugin);
  return &plugin;
}
]])
  add_library(${name} MODULE "${source}" ${plugin_SOURCES})
  set_target_properties(${name} PROPERTIES PREFIX "")
  target_link_libraries(${name} PRIVATE vdcores::experimental)
  if(LINUX)
    # The host has a copy of the library too, and the two must not mix.
    target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  endif()
endfunction()
