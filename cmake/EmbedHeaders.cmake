# Puts the headers that GPU kernels are compiled from into the library, and takes a digest of all that a plugin
# can include. Included, it adds the rule and sets `embedded_headers`; the rule then runs it as a script.

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
if(NOT CMAKE_SCRIPT_MODE_FILE)
  set(generated_folder "${PROJECT_BINARY_DIR}/generated")
  set(embedded_headers "${generated_folder}/device_headers.cpp" "${generated_folder}/headers_digest.h")
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS include/*.h src/*.h src/*.cuh)
  add_custom_command(OUTPUT ${embedded_headers} DEPENDS ${headers} "${CMAKE_CURRENT_LIST_FILE}"
                     COMMAND "${CMAKE_COMMAND}" "-Dfolder=${generated_folder}" -P "${CMAKE_CURRENT_LIST_FILE}"
                     VERBATIM)
  add_custom_target(vdcores_headers DEPENDS ${embedded_headers})  # or the rule would wait for every batch
  return()
endif()

set(entries "")
set(digests "")
foreach(base include src)
  file(GLOB_RECURSE headers RELATIVE "${root}/${base}" "${root}/${base}/*.h" "${root}/${base}/*.cuh")
  foreach(header IN LISTS headers)
    file(READ "${root}/${base}/${header}" text)
    string(SHA256 digest "${text}")
    string(APPEND digests "${header}${digest}")
    if(header MATCHES "^(base|isa|ops|runtime|vdcores)/" AND NOT header MATCHES "/(host|cpu)/|/(engine|graph)\\.h$")
      string(APPEND entries "      {\"${header}\", R\"vdcores(${text})vdcores\"},\n")
    endif()
  endforeach()
endforeach()
string(SHA256 digest "${digests}")

file(WRITE "${folder}/headers_digest.h" "#define VDCORES_HEADERS_DIGEST \"${digest}\"\n")
file(WRITE "${folder}/device_headers.cpp" "#include \"runtime/cuda/host/device_headers.h\"

std::span<const vdcores::SourceFile> vdcores::gpu::device_headers() {
  static constexpr SourceFile kHeaders[] = {
${entries}  };
  return kHeaders;
}
")
