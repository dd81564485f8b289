include(${leanstep_SOURCE_DIR}/third_party/googletest.cmake)

foreach(folder simt cpp)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
