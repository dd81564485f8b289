if(NOT LEANSTEP_WITH_CUDA)
  target_sources(leanstep PRIVATE memory_no_cuda.cpp no_cuda.cpp)
  return()
endif()

string(REPLACE ";" "," architectures "${CMAKE_CUDA_ARCHITECTURES}")
target_sources(leanstep PRIVATE launch.cpp memory_calls.cpp runtime_calls.cpp)
target_compile_definitions(leanstep PRIVATE LEANSTEP_CUDA_ARCHITECTURES="${architectures}")
# Static, so that the library loads on a machine without a driver.
target_link_libraries(leanstep PRIVATE CUDA::cudart_static)

foreach(part RANGE 3)  # kParts in batch.h
  add_library(leanstep_cuda${part} OBJECT kernels.cu)
  leanstep_configure(leanstep_cuda${part})
  target_compile_definitions(leanstep_cuda${part} PRIVATE LEANSTEP_PART=${part})
  target_sources(leanstep PRIVATE $<TARGET_OBJECTS:leanstep_cuda${part}>)
endforeach()
