# A header that includes every rule, so that a new one needs no line in a list.
file(GLOB rules RELATIVE ${leanstep_SOURCE_DIR}/cpp/src CONFIGURE_DEPENDS ${leanstep_SOURCE_DIR}/cpp/src/rules/*.h)
list(REMOVE_ITEM rules rules/rules.h)
list(TRANSFORM rules REPLACE ".+" "#include \"\\0\"\n")
string(JOIN "" includes ${rules})
file(CONFIGURE OUTPUT ${leanstep_BINARY_DIR}/generated/every_rule.h CONTENT "${includes}")

# cuda/kernels.cu is compiled once for each part, from 0 to this one.
file(STRINGS ${leanstep_SOURCE_DIR}/cuda/batch.h parts REGEX "kParts = ")
string(REGEX MATCH "[0-9]+" parts "${parts}")
math(EXPR LEANSTEP_LAST_PART "${parts} - 1")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${leanstep_SOURCE_DIR}/cuda/batch.h)

# The compiler settings of every target that sees leanstep's private headers.
function(leanstep_configure target)
  target_compile_features(${target} PUBLIC cxx_std_17)
  target_include_directories(${target} PRIVATE
    ${leanstep_SOURCE_DIR}/cpp/include ${leanstep_SOURCE_DIR}/cpp/src ${leanstep_SOURCE_DIR}/cuda
    ${leanstep_BINARY_DIR}/generated)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden CUDA_STANDARD 17)
  # Multiply-adds fuse only where the source says so, which is what makes instruction sets agree bit for bit. Kernels
  # reinterpret memory, and integers may wrap on a damaged header.
  set(flags -ffp-contract=off -fno-math-errno -fno-strict-aliasing -fwrapv -Wall -Wextra -Wshadow -Wno-unknown-pragmas
            $<$<BOOL:${LEANSTEP_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${flags}>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--ftz=true;-Xfatbin=-compress-all>")
endfunction()
