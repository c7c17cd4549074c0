cmake_minimum_required(VERSION 3.25)
project(VDCoresExamples LANGUAGES CXX)
find_package(vdcores REQUIRED)

foreach(example fused_mlp generate solver)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE vdcores::vdcores)
endforeach()

add_executable(placed_by_hand placed_by_hand.cpp)
target_link_libraries(placed_by_hand PRIVATE vdcores::experimental)

add_subdirectory(own_operator)
add_subdirectory(own_family)
