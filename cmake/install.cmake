include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/tokenferry")
install(TARGETS tokenferry EXPORT tokenferry-targets COMPONENT cpp)
install(DIRECTORY include/tokenferry TYPE INCLUDE COMPONENT cpp)
install(EXPORT tokenferry-targets NAMESPACE tokenferry:: DESTINATION "${config_dir}" COMPONENT cpp)

configure_package_config_file(cmake/tokenferry-config.cmake.in tokenferry-config.cmake
  INSTALL_DESTINATION "${config_dir}")
write_basic_package_version_file(tokenferry-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/tokenferry-config.cmake"
              "${PROJECT_BINARY_DIR}/tokenferry-config-version.cmake"
        DESTINATION "${config_dir}" COMPONENT cpp)
