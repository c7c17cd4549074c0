# The extension module vdcores._core.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS python/bindings/*.cpp)
nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE vdcores)
# Ninja compiles these last, and one batch would leave the second core idle.
list(LENGTH binding_sources count)
math(EXPR half "(${count} + 1) / 2")
set_target_properties(_core PROPERTIES UNITY_BUILD_BATCH_SIZE ${half})

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION vdcores COMPONENT python)
  install(TARGETS vdcores-bench RUNTIME DESTINATION vdcores COMPONENT python)
  install(DIRECTORY include/ src/ "${fmt_headers}/fmt" "${generated_folder}/" DESTINATION vdcores/include
          COMPONENT python FILES_MATCHING PATTERN *.h)
  set(include_folders include)
else()
  set(include_folders "${PROJECT_SOURCE_DIR}/include:${PROJECT_SOURCE_DIR}/src:${generated_folder}:${fmt_headers}")
  # Beside the Python source, so that a checkout is importable and shares one build with the C++ tests.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/python/vdcores")
endif()
# For the plugins that Python builds. They count from the package's folder.
target_compile_definitions(_core PRIVATE VDCORES_INCLUDE_FOLDERS="${include_folders}")
