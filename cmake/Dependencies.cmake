# The C++ libraries. All are headers or static archives, so the binaries need none of them at run time.

include(FetchContent)
set(VDCORES_DEPS "${PROJECT_SOURCE_DIR}/.deps" CACHE PATH "Where missing libraries are unpacked")
list(APPEND CMAKE_PREFIX_PATH "${VDCORES_DEPS}/usr")
find_program(VDCORES_APT_GET apt-get)

# Takes the installed library, else the distribution's package, else a release from upstream.
macro(vdcores_require name)
  cmake_parse_arguments(library "" "VERSION;URL" "DEBIAN" ${ARGN})
  find_package(${name} ${library_VERSION} CONFIG QUIET)
  if(NOT ${name}_FOUND AND VDCORES_APT_GET AND NOT VDCORES_UNPACKED_${name})
    message(STATUS "VDCores: unpacking ${library_DEBIAN} into ${VDCORES_DEPS}")
    execute_process(COMMAND sh "${CMAKE_CURRENT_LIST_DIR}/unpack_debian_packages.sh" "${VDCORES_DEPS}"
                            ${library_DEBIAN})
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
vdcores_require(fmt VERSION 9 DEBIAN libfmt-dev URL https://github.com/fmtlib/fmt/archive/9.1.0.tar.gz)
vdcores_require(nlohmann_json VERSION 3.11 DEBIAN nlohmann-json3-dev
                URL https://github.com/nlohmann/json/releases/download/v3.11.2/json.tar.xz)
vdcores_require(CLI11 VERSION 2 DEBIAN libcli11-dev URL https://github.com/CLIUtils/CLI11/archive/v2.1.2.tar.gz)
if(VDCORES_TESTS)
  vdcores_require(GTest VERSION 1.12 DEBIAN libgtest-dev libgmock-dev
                  URL https://github.com/google/googletest/archive/release-1.12.1.tar.gz)
endif()

add_library(vdcores_dependencies INTERFACE)
target_link_libraries(vdcores_dependencies INTERFACE nlohmann_json::nlohmann_json)
if(fmt_VERSION VERSION_GREATER_EQUAL 10)
  target_link_libraries(vdcores_dependencies INTERFACE fmt::fmt-header-only)
else()
  set(VDCORES_FMT_SOURCES "${CMAKE_CURRENT_LIST_DIR}/fmt9.cpp")
  target_include_directories(vdcores_dependencies SYSTEM INTERFACE
                             $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)
endif()
