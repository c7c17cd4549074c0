# Builds examples/ as a user would: as a project of its own, against the installed package.

set(prefix "${PROJECT_BINARY_DIR}/installed")
add_custom_target(build_examples ALL
  COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}" > install.log
  COMMAND "${CMAKE_COMMAND}" -S "${PROJECT_SOURCE_DIR}/examples" -B examples -G "${CMAKE_GENERATOR}" --log-level=WARNING
          "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}" "-DCMAKE_PREFIX_PATH=${prefix}"
          "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}" "-DCMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}"
          "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}" --no-warn-unused-cli
          -DCMAKE_BUILD_TYPE=Release
  COMMAND "${CMAKE_COMMAND}" --build examples --parallel 2
  VERBATIM)
add_dependencies(build_examples vdcores vdcores-bench)
