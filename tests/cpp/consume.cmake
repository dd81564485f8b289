# Builds and runs the example as a project of its own, with leanstep `installed` or `embedded` by add_subdirectory.
function(run)
  execute_process(COMMAND ${ARGV} WORKING_DIRECTORY ${SCRATCH} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${SCRATCH})
file(MAKE_DIRECTORY ${SCRATCH})
set(configure ${CMAKE_COMMAND} -B out -G ${GENERATOR} -DCMAKE_MAKE_PROGRAM=${MAKE} --no-warn-unused-cli
              -DCMAKE_CXX_COMPILER=${CXX} -DCMAKE_CXX_FLAGS=${FLAGS})
if(WAY STREQUAL "installed")
  run(${CMAKE_COMMAND} --install ${BUILD} --component cpp --prefix ${SCRATCH}/staged)
  file(RENAME ${SCRATCH}/staged ${SCRATCH}/prefix)  # the package must not depend on where it was put
  run(${configure} -S ${SOURCE}/cpp/examples -DCMAKE_PREFIX_PATH=${SCRATCH}/prefix)
else()
  set(ENV{LEANSTEP_OBJECTS} ${BUILD})
  run(${configure} -S ${SOURCE}/tests/cpp/embedded -DLEANSTEP_CUDA=${CUDA} -DCMAKE_CUDA_COMPILER=${NVCC}
      -DCMAKE_CUDA_ARCHITECTURES=80-real)  # the kernels are not compiled again, and one is quicker to probe
endif()
run(${CMAKE_COMMAND} --build out --parallel 1)
run(${SCRATCH}/out/spirals)
