cmake_minimum_required(VERSION 3.25)
project(OwnFamily LANGUAGES CXX)
find_package(vdcores REQUIRED)

vdcores_add_plugin(granite SOURCES granite.cpp FAMILIES granite)
