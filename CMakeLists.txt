cmake_minimum_required(VERSION 3.25)
project(VDCores VERSION 0.1.0 LANGUAGES CXX)

set(VDCORES_CUDA AUTO CACHE STRING "Build the CUDA runtime: AUTO (when nvcc is found), ON or OFF")
set_property(CACHE VDCORES_CUDA PROPERTY STRINGS AUTO ON OFF)
set(VDCORES_CUDA_ARCHITECTURES 90a CACHE STRING "GPU architectures to compile for, such as 80;90a;120")
option(VDCORES_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(VDCORES_PYTHON "Build the Python module vdcores._core" OFF)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Compiler)
include(Cuda)
include(Dependencies)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp src/*.cu)
if(NOT VDCORES_WITH_CUDA)
  list(FILTER sources EXCLUDE REGEX "\\.cu$|/src/runtime/cuda/")
endif()
add_library(vdcores STATIC ${sources} ${VDCORES_FMT_SOURCES})
add_library(vdcores::vdcores ALIAS vdcores)
target_compile_features(vdcores PUBLIC cxx_std_20)
target_include_directories(vdcores PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/src>")
target_compile_definitions(vdcores PUBLIC VDCORES_VERSION="${PROJECT_VERSION}")
target_link_libraries(vdcores PUBLIC $<BUILD_INTERFACE:vdcores_dependencies> Threads::Threads)
if(VDCORES_WITH_CUDA)
  target_compile_definitions(vdcores PUBLIC VDCORES_WITH_CUDA)
  # Not libcuda: the same binary must start on a machine that has no driver.
  target_link_libraries(vdcores PUBLIC CUDA::cudart_static)
endif()

file(GLOB bench_sources CONFIGURE_DEPENDS bench/*.cpp)
vdcores_add_executable(vdcores-bench ${bench_sources})
target_link_libraries(vdcores-bench PRIVATE CLI11::CLI11)

include(Install)

if(VDCORES_PYTHON)
  include(PythonModule)
endif()

if(VDCORES_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
