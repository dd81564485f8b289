cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(leanstep VERSION ${version} LANGUAGES CXX)

set(LEANSTEP_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (whenever nvcc is found)")
option(LEANSTEP_PYTHON "Build the Python module" ${SKBUILD})
option(LEANSTEP_TESTS "Build the C++ tests" OFF)
option(LEANSTEP_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/settings.cmake)
include(third_party/openmp.cmake)
include(third_party/cuda.cmake)

add_subdirectory(cpp)
add_subdirectory(cuda)
if(LEANSTEP_PYTHON)
  include(third_party/nanobind.cmake)
  add_subdirectory(python/bindings)
endif()
if(LEANSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
