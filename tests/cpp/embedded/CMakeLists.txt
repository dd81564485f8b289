# A trainer that carries leanstep's source, and does not itself enable CUDA or look for OpenMP.
cmake_minimum_required(VERSION 3.24)
project(embedded LANGUAGES CXX)

if(DEFINED ENV{LEANSTEP_OBJECTS})
  set(CMAKE_CXX_COMPILER_LAUNCHER sh ${CMAKE_CURRENT_SOURCE_DIR}/reuse_object.sh)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

add_subdirectory(../../.. leanstep)
if(CMAKE_BUILD_TYPE)
  message(FATAL_ERROR "leanstep chose a build type for the project that embeds it")
endif()

add_executable(spirals ../../../cpp/examples/spirals.cpp)
target_compile_options(spirals PRIVATE -O1)
target_link_libraries(spirals PRIVATE leanstep::leanstep)
