# Compiling is mostly the parsing of headers and the optimizing of templates that every file repeats. So with
# CMAKE_UNITY_BUILD, the files of a batch are compiled as one, and only code that needs -O3 gets it.

# Lowers the level of optimization, unless the user has chosen one.
function(vdcores_optimize target level)
  if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-O3")
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:${level}>)
  endif()
endfunction()

set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-Wno-subobject-linkage)  # it takes the files of a batch for headers
endif()

# Moves those of `sources` whose path under src/ starts with one of the patterns into a batch of the library.
function(vdcores_batch name level)
  list(JOIN ARGN "|" pattern)
  set(batch ${sources})
  list(FILTER batch INCLUDE REGEX "^src/(${pattern})")
  list(REMOVE_ITEM sources ${batch})
  set(sources ${sources} $<TARGET_OBJECTS:vdcores_${name}> PARENT_SCOPE)
  add_library(vdcores_${name} OBJECT ${batch})
  target_link_libraries(vdcores_${name} PRIVATE vdcores_dependencies)
  vdcores_optimize(vdcores_${name} ${level})
endfunction()
