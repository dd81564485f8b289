# Fails if OBJECTS export a symbol outside the namespace leanstep::ISA. The linker keeps one copy of a shared symbol,
# so code built for a wide instruction set could end up running on a processor that lacks it.
execute_process(COMMAND ${NM} --defined-only --extern-only --portability ${OBJECTS}
                OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^ \n]+ [A-Za-z] " symbols "${listing}")
string(LENGTH ${ISA} length)
set(own "^_?_ZZ?NK?8leanstep${length}${ISA}")  # mangled; a second Z marks a function's static variable

if(NOT symbols MATCHES "8leanstep${length}${ISA}11find_kernel")
  message(FATAL_ERROR "${NM} does not list leanstep::${ISA}::find_kernel in ${OBJECTS}")
endif()
list(FILTER symbols EXCLUDE REGEX "${own}")
list(FILTER symbols EXCLUDE REGEX "^DW\\.ref\\.__gxx_personality_v0 ")  # a pointer for unwinding, not code
if(symbols)
  list(JOIN symbols "\n  " symbols)
  message(FATAL_ERROR "The ${ISA} kernels export symbols outside leanstep::${ISA}. Mark them LEANSTEP_INLINE, or move "
                      "them into that namespace:\n  ${symbols}")
endif()
