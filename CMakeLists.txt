cmake_minimum_required(VERSION 3.18)
project(vllm_kvpool LANGUAGES CXX)

option(KVPOOL_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

function(kvpool_module name)
  nanobind_add_module(${name} NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN vllm_kvpool ${ARGN})
  target_compile_options(${name} PRIVATE
    -Wall -Wextra -Wshadow $<$<BOOL:${KVPOOL_WERROR}>:-Werror>)
endfunction()

# No -march: each kernel names the instructions it needs, and is chosen at run time.
kvpool_module(_copy csrc/copy_module.cpp csrc/cut.cpp csrc/kernel.cpp)

if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/csrc/acl_module.cpp")
  file(GLOB acl_sources CONFIGURE_DEPENDS csrc/acl*.cpp)
  kvpool_module(_acl ${acl_sources})
  target_link_libraries(_acl PRIVATE ${CMAKE_DL_LIBS})
endif()
