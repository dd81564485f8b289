nanobind_add_module(_native NOMINSIZE module.cpp)
target_link_libraries(_native PRIVATE leanstep::leanstep)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # torch loads a CUDA runtime of its own, which must not mix with the one linked in here.
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _native LIBRARY DESTINATION leanstep COMPONENT python)
