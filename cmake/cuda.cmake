# The CUDA module is built when nvcc 12 or later is found, and left out otherwise.

option(ATOLL_CUDA "Build the CUDA module if nvcc is found" ON)

if(ATOLL_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # Later GPUs compile the PTX of sm_90 when the module loads.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  include(CheckLanguage)
  check_language(CUDA)
endif()

if(ATOLL_CUDA AND CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  endif()
  find_package(CUDAToolkit 12 QUIET)
endif()

if(ATOLL_CUDA AND CUDAToolkit_FOUND)
  add_subdirectory(src/kernels/cuda)
else()
  message(STATUS "Building without the CUDA module, so GPU tensors will be refused")
endif()
