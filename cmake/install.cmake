# The C++ library, its headers and its CMake package, as the component `cpp`. A wheel takes only `python`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/leanstep)

install(TARGETS leanstep EXPORT leanstep-targets ARCHIVE COMPONENT cpp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY cpp/include/leanstep TYPE INCLUDE COMPONENT cpp)
install(EXPORT leanstep-targets NAMESPACE leanstep:: DESTINATION ${package_dir} COMPONENT cpp)
install(FILES LICENSE TYPE DOC COMPONENT cpp)

if(LEANSTEP_WITH_CUDA)
  cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH toolkit_root)
endif()
configure_package_config_file(cmake/leanstep-config.cmake.in leanstep-config.cmake INSTALL_DESTINATION ${package_dir}
                              NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(leanstep-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/leanstep-config.cmake ${PROJECT_BINARY_DIR}/leanstep-config-version.cmake
        DESTINATION ${package_dir} COMPONENT cpp)
