# A GPU compiles our kernels at run time, from one string. This turns files of
# metal/ into such strings, in a header.

# Reads `path`, with each `#include "file"` replaced by that file.
function(read_with_includes path result)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(READ "${path}" text)
  cmake_path(GET path PARENT_PATH folder)
  string(REGEX MATCHALL "#include \"[^\"]+\"" lines "${text}")
  foreach(line IN LISTS lines)
    string(REGEX REPLACE "#include \"(.+)\"" "\\1" name "${line}")
    read_with_includes("${folder}/${name}" included)
    string(REPLACE "${line}" "${included}" text "${text}")
  endforeach()
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

# Each file that follows `header` becomes `embedded::<its stem>`.
function(embed_sources header)
  set(strings "")
  foreach(path IN LISTS ARGN)
    read_with_includes("${PROJECT_SOURCE_DIR}/${path}" text)
    cmake_path(GET path STEM name)
    string(APPEND strings "constexpr const char* ${name} = R\"source(${text})source\";\n")
  endforeach()
  file(CONFIGURE OUTPUT "${header}" CONTENT "namespace embedded {\n@strings@}\n" @ONLY)
endfunction()
