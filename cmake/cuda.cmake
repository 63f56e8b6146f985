# Sets TOKENFERRY_HAS_CUDA, and enables the language if it is true.
set(TOKENFERRY_HAS_CUDA OFF)
if(NOT TOKENFERRY_CUDA)
  return()
endif()

# FindCUDAToolkit also looks in /usr/local/cuda, which is often not on PATH.
find_package(CUDAToolkit 13.0 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  if(NOT TOKENFERRY_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "TOKENFERRY_CUDA=${TOKENFERRY_CUDA} needs nvcc 13.0 or later")
  endif()
  message(STATUS "tokenferry: no nvcc 13.0 or later, so building for the CPU alone")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  # Blackwell's images come from the compute_90 PTX, which saves two passes of the front end.
  # Targets that choose their own architectures get none.
  set(has_default "$<IN_LIST:80-real,$<TARGET_PROPERTY:CUDA_ARCHITECTURES>>")
  foreach(image sm_100 sm_120)
    set(option "--generate-code=arch=compute_90$<COMMA>code=${image}")
    add_compile_options("$<$<AND:$<COMPILE_LANGUAGE:CUDA>,${has_default}>:${option}>")
  endforeach()
endif()
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2) # Debian 12's CMake does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(TOKENFERRY_HAS_CUDA ON)
