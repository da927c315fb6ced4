cmake_minimum_required(VERSION 3.22)
project(atoll VERSION 0.1.0 LANGUAGES CXX)

option(ATOLL_PYTHON "Build the Python module" OFF)
option(ATOLL_DEVELOP "Build the tests, examples and benchmarks" OFF)

include(cmake/settings.cmake)
include(cmake/dependencies.cmake)
include(cmake/modules.cmake)

# Each layer adds its own files to this one library.
add_library(atoll STATIC)
add_library(atoll::atoll ALIAS atoll)
target_compile_features(atoll PUBLIC cxx_std_20)
target_include_directories(atoll PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_compile_definitions(atoll PRIVATE ATOLL_VERSION="${PROJECT_VERSION}")
target_link_libraries(atoll PRIVATE $<BUILD_INTERFACE:atoll_dependencies>)

add_subdirectory(src/base)
add_subdirectory(src/kernels)
include(cmake/cuda.cmake)
add_subdirectory(src/topology)
add_subdirectory(src/robust)
add_subdirectory(src/net)
add_subdirectory(src/coordinator)
add_subdirectory(src/checkpoints)
add_subdirectory(src/engines)
add_subdirectory(src/launchers)
add_subdirectory(src/group)
add_subdirectory(src/training)
add_subdirectory(src/islands)
add_subdirectory(src/cli)

# Most of a small file's time, in the compiler and the linter, goes to its headers. So each of these
# layers is one translation unit, and the names that are private to its files must differ.
get_target_property(sources atoll SOURCES)
foreach(source IN LISTS sources)
  if(source MATCHES "/src/(checkpoints|coordinator|engines/stream|group|islands|kernels|kernels/gpu|launchers|net|net/real|robust|topology|training)/[a-z_]+\\.cc$")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${CMAKE_MATCH_1})
  endif()
endforeach()
# The kernel's own TCP header clashes with the C library's.
set_source_files_properties(src/net/real/tcp_socket.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(atoll PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)

include(cmake/install.cmake)

if(ATOLL_PYTHON)
  add_subdirectory(python)
endif()

if(ATOLL_DEVELOP)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
endif()
