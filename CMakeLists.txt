cmake_minimum_required(VERSION 3.18)
project(ucm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB SOURCES csrc/*.cpp csrc/gpu/*.cpp)
nanobind_add_module(_native NOMINSIZE ${SOURCES})
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION ucm/kernels)

# The store imports nothing of the kernels, so its loops are a module of their own.
nanobind_add_module(_planes NOMINSIZE csrc/store/module.cpp csrc/store/planes.cpp csrc/copy.cpp)
install(TARGETS _planes LIBRARY DESTINATION ucm/store/compression)
