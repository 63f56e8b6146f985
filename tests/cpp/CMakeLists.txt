find_package(GTest REQUIRED)

add_executable(tokenferry_tests
  core/floats_test.cpp
  core/thread_pool_test.cpp
  device/host_memory_test.cpp
  device/vectors_test.cpp
  ep/exchange_test.cpp
  ep/faults_test.cpp
  ep/fused_test.cpp
  ep/rig.cpp
  fabric/fabric_test.cpp
  fabric/network_test.cpp
  kv/chunk_keys_test.cpp
  kv/eviction_test.cpp
  kv/index_test.cpp
  kv/records_test.cpp
  kv/store_test.cpp
  kv/tier_formats_test.cpp
  kv/tiers_test.cpp
  observe/observer_test.cpp
  plan/balance_test.cpp
  plan/cost_test.cpp
  record/aead_test.cpp
  record/formats_test.cpp
  support/model_gpu.cpp)
unite_folders(tokenferry_tests)
target_include_directories(tokenferry_tests PRIVATE .)
target_compile_definitions(tokenferry_tests PRIVATE TF_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
target_link_libraries(tokenferry_tests PRIVATE
  tokenferry tokenferry_internal OpenSSL::Crypto GTest::gtest_main)
# One process for all of them: starting one is slow under a sanitizer.
add_test(NAME tokenferry_tests COMMAND tokenferry_tests)
set_tests_properties(tokenferry_tests PROPERTIES TIMEOUT 900)
