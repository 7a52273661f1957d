cmake_minimum_required(VERSION 3.18...3.31)
project(lightning_zero3 LANGUAGES NONE)

# Python runs the .pth file at start-up, which is what makes the strategy names work with no import.
set(plugins ${CMAKE_CURRENT_SOURCE_DIR}/../lightning_zero3/plugins)
install(FILES ${plugins}/registration.py DESTINATION . RENAME _lightning_zero3_registration.py)
install(FILES ${plugins}/lightning_zero3.pth DESTINATION .)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python COMPONENTS Interpreter Development.Module)
endif()
if(NOT CMAKE_CXX_COMPILER OR NOT Python_FOUND)
  message(WARNING "No C++ compiler or no Python headers: installing with the slower torch kernels only.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

pybind11_add_module(_native NO_EXTRAS bindings.cpp disk_queue.cpp thread_pool.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
target_compile_options(_native PRIVATE -Wall -Wextra)

# kernels.cpp is compiled once for each instruction set. Without fused multiply-adds, all of them round alike.
function(add_kernels name)
  add_library(${name} OBJECT kernels.cpp)
  target_compile_definitions(${name} PRIVATE ZERO3_KERNELS=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_kernels(portable_kernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2_kernels -mavx2 -mf16c)
  # GCC 12 warns about the undefined vectors inside its own AVX-512 headers.
  add_kernels(avx512_kernels -mavx512f -Wno-maybe-uninitialized -Wno-uninitialized)
endif()

install(TARGETS _native DESTINATION lightning_zero3)
