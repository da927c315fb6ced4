# Only the header is needed here. At run time the module uses the NCCL that the process has.
add_library(atoll_nccl MODULE library.cc nccl_engine.cc
  ${PROJECT_SOURCE_DIR}/src/base/tensor.cc ${PROJECT_SOURCE_DIR}/src/kernels/cuda/runtime.cc)
target_include_directories(atoll_nccl PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(atoll_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_compile_definitions(atoll_nccl PRIVATE ATOLL_VERSION="${PROJECT_VERSION}")
target_link_libraries(atoll_nccl PRIVATE CUDA::cudart_static fmt::fmt)
target_link_options(atoll_nccl PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

if(SKBUILD)
  install(TARGETS atoll_nccl LIBRARY DESTINATION atoll)
endif()
