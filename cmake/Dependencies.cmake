# The C++ libraries. All are headers or static archives, so the binaries need none of them at run time.

include(FetchContent)
set(VDCORES_DEPS "${PROJECT_SOURCE_DIR}/.deps" CACHE PATH "Where missing libraries are unpacked")
list(APPEND CMAKE_PREFIX_PATH "${VDCORES_DEPS}/usr" "${VDCORES_DEPS}/conda")
find_program(VDCORES_APT_GET apt-get)
find_program(VDCORES_MICROMAMBA micromamba)

# Takes the installed library, else Debian's or conda-forge's package, else a release from upstream.
macro(vdcores_require name)
  cmake_parse_arguments(library "" "VERSION;URL;CONDA" "DEBIAN" ${ARGN})
  set(unpack "")
  if(library_DEBIAN AND VDCORES_APT_GET)
    set(unpack sh "${CMAKE_CURRENT_LIST_DIR}/unpack_debian_packages.sh" "${VDCORES_DEPS}" ${library_DEBIAN})
  elseif(library_CONDA AND VDCORES_MICROMAMBA)
    set(unpack "${VDCORES_MICROMAMBA}" create --quiet --yes --no-deps --prefix "${VDCORES_DEPS}/conda"
               --override-channels --channel conda-forge "${library_CONDA}")
  endif()
  find_package(${name} ${library_VERSION} CONFIG QUIET)
  if(NOT ${name}_FOUND AND unpack AND NOT VDCORES_UNPACKED_${name})
    message(STATUS "VDCores: unpacking ${name} into ${VDCORES_DEPS}")
    execute_process(COMMAND ${unpack})
    find_package(${name} ${library_VERSION} CONFIG QUIET)
  endif()
  if(NOT ${name}_FOUND)
    message(STATUS "VDCores: taking ${name} from ${library_URL}")
    FetchContent_Declare(${name} URL "${library_URL}" SYSTEM)
    FetchContent_MakeAvailable(${name})
    set(VDCORES_UNPACKED_${name} ON CACHE INTERNAL "The distribution's package was tried in vain")
  endif()
endmacro()

set(CMAKE_POLICY_VERSION_MINIMUM 3.5)  # some of these releases predate CMake 4
find_package(Threads REQUIRED)
vdcores_require(fmt VERSION 11 CONDA "fmt>=11" URL https://github.com/fmtlib/fmt/archive/12.2.0.tar.gz)
vdcores_require(nlohmann_json VERSION 3.11 DEBIAN nlohmann-json3-dev
                URL https://github.com/nlohmann/json/releases/download/v3.11.2/json.tar.xz)
vdcores_require(CLI11 VERSION 2 DEBIAN libcli11-dev URL https://github.com/CLIUtils/CLI11/archive/v2.1.2.tar.gz)
if(VDCORES_TESTS)
  vdcores_require(GTest VERSION 1.12 DEBIAN libgtest-dev libgmock-dev
                  URL https://github.com/google/googletest/archive/release-1.12.1.tar.gz)
endif()

get_target_property(fmt_folders fmt::fmt-header-only INTERFACE_INCLUDE_DIRECTORIES)
find_path(fmt_headers fmt/base.h HINTS "${fmt_SOURCE_DIR}/include" ${fmt_folders}
          NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE REQUIRED)
add_library(vdcores_dependencies INTERFACE)
target_include_directories(vdcores_dependencies SYSTEM INTERFACE "${fmt_headers}")
target_link_libraries(vdcores_dependencies INTERFACE nlohmann_json::nlohmann_json)

# Packages hold fmt as a shared library only, and its header-only mode adds seconds to every source file.
# So one file is compiled in that mode, and keeps the functions that the library would export.
set(fmt_source "${PROJECT_BINARY_DIR}/fmt.cpp")
file(CONFIGURE OUTPUT "${fmt_source}" CONTENT [[
#define FMT_HEADER_ONLY
#define FMT_API __attribute__((used))
#include <fmt/format.h>
]])
