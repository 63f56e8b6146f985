add_library(tokenferry_engine OBJECT
  core/environment.cpp
  core/file_lock.cpp
  core/files.cpp
  core/process_descriptor.cpp
  core/secret_memory.cpp
  core/tensor.cpp
  core/thread_pool.cpp
  core/worker.cpp
  device/backend.cpp
  device/cpu/block_cache.cpp
  device/cpu/vectors.cpp
  device/host_memory.cpp
  ep/agreement.cpp
  ep/arguments.cpp
  ep/cpu/kernels.cpp
  ep/cpu/routing.cpp
  ep/dispatch_layout.cpp
  ep/dynamic_exchange.cpp
  ep/engine.cpp
  ep/expert_group.cpp
  ep/header.cpp
  ep/launches.cpp
  ep/network_stage.cpp
  ep/placement_map.cpp
  ep/static_exchange.cpp
  ep/static_proxy.cpp
  ep/torch/plan_builder.cpp
  ep/torch/router.cpp
  ep/validation.cpp
  fabric/fabric.cpp
  fabric/handshake.cpp
  fabric/local/local_exchange.cpp
  fabric/local/mailboxes.cpp
  fabric/local/process_watch.cpp
  fabric/local/signal_flags.cpp
  fabric/local/window.cpp
  fabric/network/admission.cpp
  fabric/network/certificates.cpp
  fabric/network/cpu/coder.cpp
  fabric/network/eager.cpp
  fabric/network/messages.cpp
  fabric/network/network.cpp
  fabric/network/tls.cpp
  fabric/network/ucx/bootstrap.cpp
  fabric/network/ucx/devices.cpp
  fabric/network/ucx/library.cpp
  fabric/network/ucx/link.cpp
  fabric/network/wire.cpp
  kv/cache/cache.cpp
  kv/cache/eviction.cpp
  kv/cache/fences.cpp
  kv/cache/index.cpp
  kv/cache/index_loose.cpp
  kv/cache/index_tenants.cpp
  kv/cache/match.cpp
  kv/cache/prompt_write.cpp
  kv/cache/read.cpp
  kv/cache/replay.cpp
  kv/cache/reuse.cpp
  kv/cache/server/connection.cpp
  kv/cache/server/labels.cpp
  kv/cache/server/protocol.cpp
  kv/cache/server/server.cpp
  kv/cache/server/session.cpp
  kv/cache/server/socket.cpp
  kv/cache/space.cpp
  kv/cache/tiers/catalog.cpp
  kv/cache/tiers/disk.cpp
  kv/cache/tiers/disk_files.cpp
  kv/cache/tiers/fetch.cpp
  kv/cache/tiers/remote.cpp
  kv/cache/tiers/remote_breaker.cpp
  kv/cache/tiers/remote_queue.cpp
  kv/cache/tiers/stopped.cpp
  kv/cache/tiers/stored_chunk.cpp
  kv/cache/tiers/tiers.cpp
  kv/cache/write.cpp
  kv/client/cache_options.cpp
  kv/client/chunk_keys.cpp
  kv/client/cpu/coder.cpp
  kv/client/cpu/mover.cpp
  kv/client/drop.cpp
  kv/client/groups.cpp
  kv/client/job.cpp
  kv/client/kv_store.cpp
  kv/client/layout.cpp
  kv/client/record_batch.cpp
  kv/client/scheduler.cpp
  kv/client/shared_cache.cpp
  kv/client/store.cpp
  kv/client/store_keys.cpp
  kv/client/torch/hardware.cpp
  kv/client/torch/mover.cpp
  kv/client/transfers.cpp
  observe/audit.cpp
  observe/audit_file.cpp
  observe/audit_verify.cpp
  observe/detector.cpp
  observe/hooks.cpp
  observe/observer.cpp
  observe/tallies.cpp
  observe/trace.cpp
  plan/balance.cpp
  plan/cost.cpp
  plan/rebalance.cpp
  plan/routing.cpp
  plan/spread.cpp
  plan/topology.cpp
  plan/traffic.cpp
  record/cpu/aead.cpp
  record/cpu/packing.cpp
  record/cpu/segments.cpp
  record/digest.cpp
  record/key_file.cpp
  record/key_ring.cpp
  record/key_text.cpp
  record/seal_contexts.cpp)
target_link_libraries(tokenferry_engine PRIVATE tokenferry_internal OpenSSL::SSL)
unite_folders(tokenferry_engine)

# The tests compile these again, and link them against a stand-in for CUDA.
if(TOKENFERRY_HAS_CUDA)
  set(device_sources
    device/cuda/backend.cpp
    device/cuda/context.cpp
    device/cuda/launcher.cpp
    ep/cuda/kernels.cu
    fabric/network/cuda/coder.cu
    kv/client/cuda/kernels.cu
    kv/client/cuda/loader.cpp
    kv/client/cuda/mover.cpp
    kv/client/cuda/saver.cpp
    kv/client/cuda/staging.cpp)
else()
  set(device_sources
    device/cuda/absent.cpp ep/cuda/absent.cpp fabric/network/cuda/absent.cpp kv/client/cuda/absent.cpp)
endif()
list(TRANSFORM device_sources PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
set(TOKENFERRY_DEVICE_SOURCES ${device_sources} PARENT_SCOPE)

add_library(tokenferry_objects INTERFACE)
target_sources(tokenferry_objects INTERFACE $<TARGET_OBJECTS:tokenferry_engine>)

add_library(tokenferry STATIC ${device_sources})
add_library(tokenferry::tokenferry ALIAS tokenferry)
target_compile_features(tokenferry PUBLIC cxx_std_20)
target_include_directories(tokenferry PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(tokenferry PRIVATE $<BUILD_INTERFACE:tokenferry_internal>
  $<BUILD_INTERFACE:tokenferry_objects> OpenSSL::SSL OpenSSL::Crypto Threads::Threads
  ${CMAKE_DL_LIBS})
if(TOKENFERRY_HAS_CUDA)
  target_link_libraries(tokenferry PRIVATE CUDA::cudart_static)
endif()

# Compiles the CPU's inner loops for one instruction set; further arguments are its flags.
function(add_loops source function name bytes)
  cmake_path(GET source STEM stem)
  set(target ${name}_${stem})
  add_library(${target} OBJECT ${source})
  target_link_libraries(${target} PRIVATE tokenferry_internal)
  target_compile_definitions(${target} PRIVATE
    TF_VECTOR_BYTES=${bytes} TF_VECTOR_NAME="${name}" TF_VECTOR_FUNCTION=${name}_${function})
  target_compile_options(${target} PRIVATE ${ARGN})
  target_sources(tokenferry_objects INTERFACE $<TARGET_OBJECTS:${target}>)
endfunction()

set(vectors device/cpu/vector_loops.cpp vectors)
set(codec record/cpu/codec_loops.cpp codec_loops)
add_loops(${vectors} portable 16)
add_loops(${codec} portable 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  add_loops(${vectors} avx2 32 -mavx2 -mf16c)
  add_loops(${codec} avx2 32 -mavx2 -mbmi -mpopcnt)
  add_loops(${vectors} avx512 64 -mavx512f)
  add_loops(${codec} avx512 64 -mavx512bw -mavx512vbmi -mavx512vbmi2 -mpopcnt)
endif()
