cmake_minimum_required(VERSION 3.25)
project(tokenferry VERSION 0.1.0 LANGUAGES CXX)

set(TOKENFERRY_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
option(TOKENFERRY_PYTHON "Build the Python module" OFF)
option(TOKENFERRY_TESTS "Build the C++ tests" OFF)
option(TOKENFERRY_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto SSL)
find_package(Threads REQUIRED)
include(cmake/cuda.cmake)
include(cmake/unity.cmake)

# What the engine, the bindings and the tests compile with, and users do not.
add_library(tokenferry_internal INTERFACE)
target_include_directories(tokenferry_internal INTERFACE src include)
target_compile_definitions(tokenferry_internal INTERFACE TF_VERSION="${PROJECT_VERSION}")
target_compile_options(tokenferry_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-strict-aliasing>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
if(TOKENFERRY_WERROR)
  target_compile_options(tokenferry_internal INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()

add_subdirectory(src)
include(cmake/install.cmake)
if(TOKENFERRY_PYTHON)
  add_subdirectory(bindings)
endif()
if(TOKENFERRY_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
