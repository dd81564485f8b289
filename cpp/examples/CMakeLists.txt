# A project of its own, which uses the installed library: cmake -S cpp/examples -B out -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.24)
project(leanstep_examples LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

find_package(leanstep REQUIRED)

add_executable(spirals spirals.cpp)
target_link_libraries(spirals PRIVATE leanstep::leanstep)
