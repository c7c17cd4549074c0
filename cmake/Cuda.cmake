# Enables CUDA as VDCORES_CUDA asks, and sets VDCORES_WITH_CUDA.

set(VDCORES_WITH_CUDA OFF)
if(VDCORES_CUDA)
  find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
  if(CMAKE_CUDA_COMPILER)
    set(VDCORES_WITH_CUDA ON)
  elseif(NOT VDCORES_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "VDCORES_CUDA is ${VDCORES_CUDA}, but nvcc was not found. Put it on PATH or set CUDACXX.")
  endif()
endif()
if(NOT VDCORES_WITH_CUDA)
  message(STATUS "VDCores: building for the CPU only")
  return()
endif()

# Architectures go by -gencode, because older CMake versions reject suffixes such as the "a" of 90a.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)
message(STATUS "VDCores: building for the CPU and for CUDA architectures ${VDCORES_CUDA_ARCHITECTURES}")

if(NOT "cuda_std_20" IN_LIST CMAKE_CUDA_COMPILE_FEATURES)  # CMake 3.25.1 does not know it
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

set(cuda_options --expt-relaxed-constexpr -ftz=true -lineinfo -Xptxas=-v -Xcompiler=-Wall)
foreach(architecture IN LISTS VDCORES_CUDA_ARCHITECTURES)
  list(APPEND cuda_options -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
# fmt 9 turns constexpr off under nvcc, and then does not compile as C++20.
add_compile_definitions($<$<COMPILE_LANGUAGE:CUDA>:FMT_USE_CONSTEXPR=1>)

set(CMAKE_CUDA_COMPILER_LAUNCHER sh "${CMAKE_CURRENT_LIST_DIR}/keep_ptxas_report.sh" ${CMAKE_CXX_COMPILER_LAUNCHER})
