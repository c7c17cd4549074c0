# Language level, warnings and linking rules for every target of the project.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(VDCORES_CCACHE ccache)
if(VDCORES_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${VDCORES_CCACHE}")
endif()

# Designated initializers leave fields at their defaults on purpose.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

# A program that uses the library and can be copied to a machine with an older C++ runtime. The unwinder
# stays shared, or a plugin's exceptions could not be caught.
function(vdcores_add_executable name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE vdcores)
  if(LINUX)
    target_link_options(${name} PRIVATE -static-libstdc++)
  endif()
endfunction()
