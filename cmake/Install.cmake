# Installs the library and its public headers, for find_package(vdcores) and the target vdcores::vdcores.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/vdcores")

install(TARGETS vdcores EXPORT vdcores-targets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(TARGETS vdcores-bench)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT vdcores-targets NAMESPACE vdcores:: DESTINATION "${package_folder}")

file(CONFIGURE OUTPUT vdcores-config.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(Threads)
if(@CUDAToolkit_FOUND@)
  find_dependency(CUDAToolkit @CUDAToolkit_VERSION_MAJOR@)
endif()
include("${CMAKE_CURRENT_LIST_DIR}/vdcores-targets.cmake")
]])
write_basic_package_version_file(vdcores-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/vdcores-config.cmake" "${PROJECT_BINARY_DIR}/vdcores-config-version.cmake"
        DESTINATION "${package_folder}")
