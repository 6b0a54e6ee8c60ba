cmake_minimum_required(VERSION 3.18)
project(vllm_kvpool LANGUAGES CXX)

option(KVPOOL_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

function(kvpool_module name)
  nanobind_add_module(${name} NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN vllm_kvpool ${ARGN})
  target_include_directories(${name} PRIVATE csrc)
  target_compile_options(${name} PRIVATE
    -Wall -Wextra -Wshadow $<$<BOOL:${KVPOOL_WERROR}>:-Werror>)
endfunction()

# Only a kernel's own file is compiled for the instructions that it needs, and kernel.cpp chooses
# among the kernels at run time.
function(kvpool_kernel source)
  target_sources(_copy PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

kvpool_module(_copy csrc/copy/module.cpp csrc/copy/plan.cpp csrc/copy/kernels/kernel.cpp)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  kvpool_kernel(csrc/copy/kernels/avx512.cpp -mavx512f -mvpclmulqdq -mpclmul)
  kvpool_kernel(csrc/copy/kernels/avx2.cpp -mavx2 -mvpclmulqdq -mpclmul)
  kvpool_kernel(csrc/copy/kernels/pclmul.cpp -msse4.2 -mpclmul)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  kvpool_kernel(csrc/copy/kernels/pmull.cpp -march=armv8-a+crc+crypto)
endif()

kvpool_module(_files csrc/files/module.cpp)

find_package(Threads REQUIRED)
target_link_libraries(_copy PRIVATE Threads::Threads)

kvpool_module(_arena csrc/arena/module.cpp csrc/arena/arena.cpp csrc/arena/writer.cpp
  csrc/arena/ages.cpp csrc/arena/eviction.cpp csrc/arena/repair.cpp csrc/arena/shares.cpp
  csrc/arena/stains.cpp)
target_link_libraries(_arena PRIVATE Threads::Threads)

kvpool_module(_acl csrc/acl/module.cpp csrc/acl/runtime.cpp)
target_link_libraries(_acl PRIVATE ${CMAKE_DL_LIBS})
