cmake_minimum_required(VERSION 3.25)
project(OwnOperator LANGUAGES CXX)
find_package(vdcores REQUIRED)

vdcores_add_plugin(my_ops HEADERS my_norm.h OPERATORS MyNorm)

add_executable(check check.cpp)
target_link_libraries(check PRIVATE vdcores::vdcores)
