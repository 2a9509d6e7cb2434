# Run as a script, it fails unless the Mach-O files MODULE and LIBMLX load the
# same libc++. MLX waits on an atomic that we notify, and the two meet in a
# table inside that library. With two libraries, a linear loss would hang.

function(read_libcxx path result)
  file(STRINGS "${path}" names REGEX "/libc\\+\\+[.0-9]*\\.dylib$" LIMIT_COUNT 1)
  if(NOT names)
    set(names "no shared libc++")
  endif()
  set(${result} "${names}" PARENT_SCOPE)
endfunction()

read_libcxx("${MODULE}" ours)
read_libcxx("${LIBMLX}" theirs)
if(NOT ours STREQUAL theirs)
  message(FATAL_ERROR
    "[mlx_losses] This build loads ${ours}, but MLX loads ${theirs}. With two "
    "copies of libc++, a linear loss would wait for ever. Build with Apple's "
    "compiler: set CXX=/usr/bin/clang++, and unset LDFLAGS and CXXFLAGS.")
endif()
