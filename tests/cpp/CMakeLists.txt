find_package(GTest REQUIRED)

add_executable(tokenferry_tests
  core/floats_test.cpp
  core/fork_guard_test.cpp
  core/thread_pool_test.cpp
  device/cuda_backend_test.cpp
  device/host_memory_test.cpp
  device/vectors_test.cpp
  ep/counts_test.cpp
  ep/exchange_test.cpp
  ep/faults_test.cpp
  ep/fused_test.cpp
  ep/padded_test.cpp
  ep/processes_test.cpp
  ep/rig.cpp
  ep/static_test.cpp
  fabric/fabric_test.cpp
  fabric/messages_test.cpp
  fabric/network_test.cpp
  fabric/ucx_test.cpp
  kv/cache/cache_test.cpp
  kv/client/chunk_keys_test.cpp
  kv/cache/eviction_test.cpp
  kv/cache/index_test.cpp
  kv/cache/server_test.cpp
  kv/client/groups_test.cpp
  kv/client/records_test.cpp
  kv/client/scheduling_test.cpp
  kv/client/store_test.cpp
  kv/cache/tier_formats_test.cpp
  kv/client/tiers_test.cpp
  observe/observer_test.cpp
  plan/balance_test.cpp
  plan/cost_test.cpp
  record/aead_test.cpp
  record/formats_test.cpp
  record/segments_test.cpp
  support/suppressions.cpp
  support/ucx.cpp)
unite_folders(tokenferry_tests)
target_include_directories(tokenferry_tests PRIVATE .)
target_compile_definitions(tokenferry_tests PRIVATE TF_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
target_link_libraries(tokenferry_tests PRIVATE tokenferry_objects tokenferry_internal
  OpenSSL::SSL OpenSSL::Crypto Threads::Threads ${CMAKE_DL_LIBS} GTest::gtest_main)
# The tests of UCX use PyPI's, from the environment that `make` sets up, or else the system's.
file(GLOB ucx_wheel "${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/libucx/lib/libucp.so.0")
set_source_files_properties(support/ucx.cpp PROPERTIES
  COMPILE_DEFINITIONS TF_UCX_LIBRARY="${ucx_wheel}")
# One process for many tests: starting one is slow under a sanitizer.
add_test(NAME host COMMAND tokenferry_tests --gtest_filter=-*Gpu*)
set_tests_properties(host PROPERTIES TIMEOUT 900)

if(NOT TOKENFERRY_HAS_CUDA)
  target_sources(tokenferry_tests PRIVATE ${TOKENFERRY_DEVICE_SOURCES} stand_in/absent.cpp)
  return()
endif()

# The product's CUDA code as PTX that the stand-in can read, with a count of the lines that run.
add_library(cuda_under_test OBJECT ${TOKENFERRY_DEVICE_SOURCES})
target_compile_options(cuda_under_test PRIVATE
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<CONFIG:Release>>:--coverage;-O0>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<CONFIG:Release>>:-Xcompiler=--coverage,-O0>")
target_link_options(tokenferry_tests PRIVATE $<$<CONFIG:Release>:--coverage>)

# Under a sanitizer the interpreter would be too slow, and it checks its own accesses.
set(interpreter access arithmetic block collective conversion ptx)
list(TRANSFORM interpreter REPLACE ".+" "stand_in/\\0.cpp")
set_source_files_properties(${interpreter} PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
add_library(stand_in OBJECT ${interpreter}
  stand_in/device_api.cpp
  stand_in/machine.cpp
  stand_in/memory.cpp
  stand_in/memory_api.cpp
  stand_in/stand_in.cpp
  stand_in/stream_api.cpp)

target_link_libraries(tokenferry_tests PRIVATE cuda_under_test stand_in)
target_sources(tokenferry_tests PRIVATE
  fabric/coder_test.cpp
  kv/client/counts_test.cpp
  kv/client/staging_test.cpp
  record/aead_kernels_test.cu
  stand_in/planted_faults_test.cu)
foreach(target cuda_under_test stand_in tokenferry_tests)
  target_link_libraries(${target} PRIVATE tokenferry_internal)
  target_include_directories(${target} PRIVATE .)
  target_include_directories(${target} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--no-compress>)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES 90-virtual CUDA_RUNTIME_LIBRARY None)
endforeach()
set(TOKENFERRY_GPU_TESTS "*Gpu*" CACHE STRING "The filter of the tests that run on the stand-in")
add_test(NAME cuda COMMAND tokenferry_tests --gtest_filter=${TOKENFERRY_GPU_TESTS})
set_tests_properties(cuda PROPERTIES TIMEOUT 1800)
