include(${leanstep_SOURCE_DIR}/third_party/googletest.cmake)

add_subdirectory(simt)
add_subdirectory(cpp)
