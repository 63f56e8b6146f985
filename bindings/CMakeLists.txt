find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# For a wheel of the stable ABI, the code that depends on Python's release is in nanobind's own package.
if(SKBUILD_SABI_VERSION)
  set(split_mode BACKEND_MODULE nanobind_backend)
endif()
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${split_mode}
  collective.cpp credentials.cpp experts.cpp integers.cpp keys.cpp kv.cpp module.cpp observe.cpp plan.cpp replay.cpp
  cache_server.cpp system.cpp device_requests.cpp remote.cpp router.cpp torch.cpp ucx.cpp)
unite_folders(_native)
target_link_libraries(_native PRIVATE tokenferry tokenferry_internal OpenSSL::Crypto)
# Hides the static CUDA runtime from PyTorch's own.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

nanobind_add_stub(_native_stub MODULE _native OUTPUT _native.pyi
  PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native)

install(TARGETS _native LIBRARY DESTINATION tokenferry COMPONENT python)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_native.pyi" DESTINATION tokenferry COMPONENT python)
