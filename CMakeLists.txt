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
target_include_directories(atoll PUBLIC include PRIVATE src)
target_compile_definitions(atoll PRIVATE ATOLL_VERSION="${PROJECT_VERSION}")
target_link_libraries(atoll PRIVATE atoll_dependencies)

add_subdirectory(src/base)
add_subdirectory(src/kernels)
include(cmake/cuda.cmake)
add_subdirectory(src/net)
add_subdirectory(src/coordinator)
add_subdirectory(src/engines)
add_subdirectory(src/launchers)
add_subdirectory(src/group)
add_subdirectory(src/training)
add_subdirectory(src/cli)

if(ATOLL_PYTHON)
  add_subdirectory(python)
endif()

if(ATOLL_DEVELOP)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
endif()
