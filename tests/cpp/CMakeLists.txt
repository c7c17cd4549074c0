# Each folder NAME becomes the program build/tests/test_NAME, but for those that all tests share.
set(shared_folders support emulator_runtime)

include(GoogleTest)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
include_directories(.)
link_libraries(GTest::gmock GTest::gtest_main)

function(glob_sources result)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

add_library(vdcores_test_support STATIC)
set_target_properties(vdcores_test_support PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(folder IN LISTS shared_folders)
  glob_sources(sources ${folder})
  target_sources(vdcores_test_support PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
endforeach()
vdcores_optimize(vdcores_test_support -O2)
target_link_libraries(vdcores_test_support PUBLIC vdcores)
link_libraries(vdcores_test_support)

file(GLOB folders CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *)
list(REMOVE_ITEM folders CMakeLists.txt tools ${shared_folders})
foreach(folder IN LISTS folders)
  glob_sources(sources ${folder})
  if(sources)
    vdcores_add_executable(test_${folder} ${sources})
    # Test bodies are mostly GoogleTest's macros, which are slow to optimize and gain nothing from it.
    target_compile_options(test_${folder} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O1>")
    gtest_discover_tests(test_${folder} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
  endif()
endforeach()

vdcores_add_executable(emulated_logits tools/emulated_logits.cpp)
vdcores_optimize(emulated_logits -O1)
