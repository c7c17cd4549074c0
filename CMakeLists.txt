cmake_minimum_required(VERSION 3.25)
project(VDCores VERSION 0.1.0 LANGUAGES CXX)

option(VDCORES_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(VDCORES_PYTHON "Build the Python module vdcores._core" OFF)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Compiler)
include(Batches)
include(Dependencies)
include(EmbedHeaders)

target_include_directories(vdcores_dependencies INTERFACE include src)
target_compile_definitions(vdcores_dependencies INTERFACE VDCORES_VERSION="${PROJECT_VERSION}")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" src/*.cpp)
# Loops over weights and activations.
vdcores_batch(loops -O3 base/ ops/formats/ ops/linear/cpu_ ops/attention/attend_cpu ops/simd/staging runtime/cpu/
              checkpoint/adapter[.])
vdcores_batch(weights -O3 "checkpoint/(checkpoint|random_weights|quantized/(quantized_|stored_))"
              "models/(weights|quantization)")
# What a step or the start of a model waits for.
vdcores_batch(engine -O2 engine/ "ops/(attention|lora)/plan")
vdcores_batch(compiler -O2 "compiler/[^/]*$" isa/)
vdcores_batch(runtime -O2 runtime/ ops/backends/backends "api/(program|device|run_checks|tensors|replay)")
# Graphs, files and text, which take little time to run.
vdcores_batch(graphs -O1 api/ graph/ compiler/graph/)
vdcores_batch(operators -O1
              "ops/(attention|experts|linear|lora|recurrent|sampling|select|sequence|shape|speculation)/")
vdcores_batch(models -O1 checkpoint/ "models/[^/]*$" trace/)
vdcores_batch(replies -O1 reply/)
vdcores_batch(families -O1 models/families/)
add_library(vdcores_fmt OBJECT "${fmt_source}")
target_link_libraries(vdcores_fmt PRIVATE vdcores_dependencies)
vdcores_optimize(vdcores_fmt -O1)

# The rest is compiled file by file, as the code for each instruction set must be.
add_library(vdcores STATIC ${sources} ${embedded_headers} $<TARGET_OBJECTS:vdcores_fmt>)
add_library(vdcores::vdcores ALIAS vdcores)
add_dependencies(vdcores vdcores_headers)
set_target_properties(vdcores PROPERTIES UNITY_BUILD OFF)
target_compile_features(vdcores PUBLIC cxx_std_20)
target_include_directories(vdcores PRIVATE "${generated_folder}")
target_compile_definitions(vdcores PUBLIC VDCORES_VERSION="${PROJECT_VERSION}")
target_link_libraries(vdcores PUBLIC $<BUILD_INTERFACE:vdcores_dependencies> Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB bench_sources CONFIGURE_DEPENDS bench/*.cpp)
vdcores_add_executable(vdcores-bench ${bench_sources})
target_link_libraries(vdcores-bench PRIVATE CLI11::CLI11)
vdcores_optimize(vdcores-bench -O1)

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
