cmake_minimum_required(VERSION 3.25)
project(VDCores VERSION 0.1.0 LANGUAGES CXX)

option(VDCORES_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(VDCORES_PYTHON "Build the Python module vdcores._core" OFF)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Compiler)
include(Dependencies)
include(EmbedHeaders)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(vdcores STATIC ${sources} ${embedded_headers} "${fmt_source}")
add_library(vdcores::vdcores ALIAS vdcores)
target_compile_features(vdcores PUBLIC cxx_std_20)
target_include_directories(vdcores PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/src>")
target_include_directories(vdcores PRIVATE "${generated_folder}")
target_compile_definitions(vdcores PUBLIC VDCORES_VERSION="${PROJECT_VERSION}")
target_link_libraries(vdcores PUBLIC $<BUILD_INTERFACE:vdcores_dependencies> Threads::Threads ${CMAKE_DL_LIBS})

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
  if(NOT CMAKE_CROSSCOMPILING)
    include(Examples)
  endif()
endif()
