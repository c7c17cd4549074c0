# The C++ libraries. All are headers or static archives, so the binaries need none of them at run time.

find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(CLI11 2 REQUIRED)
if(VDCORES_TESTS)
  find_package(GTest 1.12 CONFIG REQUIRED)
  find_package(rapidcheck REQUIRED)
endif()
