# Builds the tuned CPU kernels. If this fails, pyproject.toml has the wheel built without them.
cmake_minimum_required(VERSION 3.18)
project(kvmesh LANGUAGES CXX)

option(KVMESH_EMULATE_AVX512 "For tests: also build the AVX-512 kernels on portable stand-ins" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)
# Python imports the module only on a CPU that has these three.
add_compile_options(-mavx2 -mfma -mf16c -fopenmp-simd -fno-strict-aliasing -fno-math-errno -Wall)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/module.cpp
  csrc/attention/attend.cpp
  csrc/attention/plan.cpp
  csrc/attention/portable.cpp
  csrc/attention/store.cpp
  csrc/isa/avx2.cpp
  csrc/isa/choice.cpp
  csrc/ops/coded.cpp
  csrc/ops/delta.cpp
  csrc/ops/experts.cpp
  csrc/ops/linear.cpp
  csrc/ops/low_rank.cpp
  csrc/ops/panels.cpp
  csrc/ops/pointwise.cpp
  csrc/ops/quantize.cpp
  csrc/runtime/context.cpp
  csrc/runtime/exchange.cpp
  csrc/runtime/memory.cpp
  csrc/runtime/pool.cpp
)
target_link_libraries(_native PRIVATE Threads::Threads)
set_source_files_properties(csrc/module.cpp PROPERTIES COMPILE_OPTIONS -O1)

check_cxx_compiler_flag(-mavx512bf16 KVMESH_COMPILER_HAS_AVX512)
if(KVMESH_COMPILER_HAS_AVX512)
  add_library(avx512 OBJECT csrc/isa/avx512.cpp)
  # The tile instructions are written out, so it is the assembler that must know them.
  check_cxx_source_compiles("int main() { asm(\"tdpbf16ps %tmm2, %tmm1, %tmm0\"); }"
    KVMESH_ASSEMBLER_HAS_AMX)
  if(KVMESH_ASSEMBLER_HAS_AMX)
    target_sources(avx512 PRIVATE csrc/isa/amx.cpp)
    target_compile_definitions(_native PRIVATE KVMESH_AMX)
  endif()
  # GCC 12 warns about its own AVX-512 header.
  target_compile_options(avx512 PRIVATE -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni
    -mavx512bf16 -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_link_libraries(_native PRIVATE avx512)
  target_compile_definitions(_native PRIVATE KVMESH_AVX512)
endif()

if(KVMESH_EMULATE_AVX512)
  add_library(avx512_emulated OBJECT csrc/isa/avx512.cpp)
  target_compile_definitions(avx512_emulated PRIVATE KVMESH_EMULATED)
  target_compile_options(avx512_emulated PRIVATE -O1 -Wno-psabi)
  target_link_libraries(_native PRIVATE avx512_emulated)
  target_compile_definitions(_native PRIVATE KVMESH_EMULATE_AVX512)
endif()

install(TARGETS _native LIBRARY DESTINATION kvmesh/worker/kernels/cpu)
