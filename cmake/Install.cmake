# Installs the library and its public headers, for find_package(vdcores) and the target vdcores::vdcores.
# The target vdcores::experimental adds the internal headers, which operators are written against.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/vdcores")

install(TARGETS vdcores EXPORT vdcores-targets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(TARGETS vdcores-bench)
install(DIRECTORY include/ TYPE INCLUDE)

set(experimental_folder "${CMAKE_INSTALL_INCLUDEDIR}/vdcores/experimental")
add_library(experimental INTERFACE)
target_link_libraries(experimental INTERFACE vdcores)
target_include_directories(experimental INTERFACE "$<INSTALL_INTERFACE:${experimental_folder}>")
install(TARGETS experimental EXPORT vdcores-targets)
install(DIRECTORY src/ DESTINATION "${experimental_folder}" FILES_MATCHING PATTERN *.h PATTERN *.cuh)
install(FILES "${generated_folder}/headers_digest.h" DESTINATION "${experimental_folder}")
# They include fmt, which must be the version that the library was built with.
install(DIRECTORY "${fmt_headers}/fmt" DESTINATION "${experimental_folder}")

install(FILES cmake/Plugin.cmake DESTINATION "${package_folder}")
install(EXPORT vdcores-targets NAMESPACE vdcores:: DESTINATION "${package_folder}")

file(CONFIGURE OUTPUT vdcores-config.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/vdcores-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/Plugin.cmake")
]])
write_basic_package_version_file(vdcores-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/vdcores-config.cmake" "${PROJECT_BINARY_DIR}/vdcores-config-version.cmake"
        DESTINATION "${package_folder}")
