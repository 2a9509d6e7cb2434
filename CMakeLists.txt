cmake_minimum_required(VERSION 3.25)
project(mlx_losses LANGUAGES CXX)

option(MLX_LOSSES_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Unless the package's root is given, `python -m` with the other arguments prints it.
macro(find_through_python package)
  if(NOT ${package}_ROOT)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -m ${ARGN}
      OUTPUT_VARIABLE ${package}_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE
      COMMAND_ERROR_IS_FATAL ANY)
  endif()
  find_package(${package} CONFIG REQUIRED)
endmacro()

find_through_python(nanobind nanobind --cmake_dir)
find_through_python(MLX mlx --cmake-dir)
set(MLX_LOSSES_MLX_VERSION "${MLX_VERSION}" CACHE STRING
  "MLX's version as Python reports it, which differs for a development build")

include(cmake/EmbedSources.cmake)
embed_sources(embedded_sources.h
  metal/gpu/metal_program.h metal/gpu/cuda_program.h metal/gpu/cuda_entry.h)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE "${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}")
# The layout of MLX's classes depends on NDEBUG, and its wheels define it.
target_compile_definitions(settings INTERFACE NDEBUG)
target_compile_options(settings INTERFACE -Wall -Wextra $<$<BOOL:${MLX_LOSSES_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND NOT APPLE)
  # It reports what `std::bind` uses inside libstdc++ 12.
  target_compile_options(settings INTERFACE -Wno-deprecated-declarations)
endif()

# Every source, but for those of one platform or instruction set.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" csrc/*.cpp)
list(FILTER sources EXCLUDE REGEX "/metal/|/cuda[/.]|/cpu/kernels")

# NB_DOMAIN lets `mx.array` pass between MLX's module and ours.
nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS NB_DOMAIN mlx NOMINSIZE ${sources})
# Most of the time to compile a file would go into MLX's headers. Batches share them, and still let
# an edit compile only a part again.
set_target_properties(_core nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
target_precompile_headers(_core PRIVATE <functional> <map> <unordered_set> <mlx/primitives.h>
  <mlx/ops.h> <mlx/transforms.h>)
# This code builds graphs, and no loop over logits is in it.
target_compile_options(_core PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(nanobind-static PRIVATE $<$<CONFIG:Release>:-O1>)
# The bindings take the longest, and Apple's headers define macros with common names.
set_source_files_properties(csrc/bindings.cpp csrc/backend/metal/launcher.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
find_package(Threads REQUIRED)
target_link_libraries(_core PRIVATE mlx settings Threads::Threads)

# The CPU kernels for one instruction set; the arguments after it are its flags.
function(add_cpu_kernels set)
  # They take the longest. Ninja starts them early because an archive adds a step after them.
  add_library(kernels_${set} STATIC csrc/backend/cpu/kernels.cpp)
  target_compile_definitions(kernels_${set} PRIVATE FIND_KERNEL=find_kernel_${set})
  target_compile_options(kernels_${set} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC would undo the interleaving of a pack's vectors.
    target_compile_options(kernels_${set} PRIVATE -fno-tree-ter -fschedule-insns -fsched-pressure)
    # These passes take a third of its time, and gain nothing on code that is in vectors already.
    target_compile_options(kernels_${set} PRIVATE $<$<CONFIG:Release>:-O2> -fno-tree-vectorize
      -fno-tree-pre -fno-tree-vrp -fno-code-hoisting -fno-gcse -fno-rerun-cse-after-loop
      -fno-schedule-insns2)
  endif()
  target_link_libraries(kernels_${set} PRIVATE settings)
  target_link_libraries(_core PRIVATE kernels_${set})
endfunction()

add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx512 -mavx512f -mavx512dq -mavx512bw -mfma -mf16c)
endif()

# A wheel and an editable install both put the module beside the `mlx` package.
set_target_properties(_core PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
if(APPLE)
  target_sources(_core PRIVATE csrc/backend/metal/launcher.cpp)
  target_include_directories(_core SYSTEM PRIVATE ${MLX_INCLUDE_DIRS})
  target_link_libraries(_core PRIVATE objc)
  # MLX names frameworks inside its builder's Xcode, none of which we use.
  set_target_properties(mlx PROPERTIES INTERFACE_LINK_LIBRARIES "")
  add_custom_command(TARGET _core POST_BUILD VERBATIM
    COMMAND "${CMAKE_COMMAND}" "-DMODULE=$<TARGET_FILE:_core>" "-DLIBMLX=$<TARGET_FILE:mlx>"
      -P "${PROJECT_SOURCE_DIR}/cmake/RequireSameLibcxx.cmake")
  set_target_properties(_core PROPERTIES INSTALL_RPATH "@loader_path/../mlx/lib")
else()
  target_sources(_core PRIVATE csrc/backend/cuda/launcher.cpp csrc/mlx_internals/cuda.cpp)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/../mlx/lib")
endif()

# Importing the package compares this with the MLX that is installed.
file(CONFIGURE OUTPUT _build.py CONTENT [[
MLX_VERSION = "@MLX_LOSSES_MLX_VERSION@"
COMPILER = "@CMAKE_CXX_COMPILER_ID@ @CMAKE_CXX_COMPILER_VERSION@"
NANOBIND_VERSION = "@nanobind_VERSION@"
]] @ONLY)

install(TARGETS _core LIBRARY DESTINATION mlx_losses)
install(FILES "${PROJECT_BINARY_DIR}/_build.py" DESTINATION mlx_losses)
# What `python -m mlx_losses rebuild` builds from.
install(FILES CMakeLists.txt DESTINATION mlx_losses/_source)
install(DIRECTORY cmake csrc metal DESTINATION mlx_losses/_source
  FILES_MATCHING REGEX "\\.(cmake|cpp|h)$" PATTERN __pycache__ EXCLUDE)
