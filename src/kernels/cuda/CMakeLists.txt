add_library(atoll_cuda MODULE module.cc runtime.cc columns.cu reduce.cu round.cu state.cu)
target_include_directories(atoll_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(atoll_cuda PRIVATE ATOLL_VERSION="${PROJECT_VERSION}")
target_link_libraries(atoll_cuda PRIVATE CUDA::cudart_static)
# The host program may have a CUDA runtime of its own, of another version.
target_link_options(atoll_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
# Without fused multiply-adds, the GPU rounds as the CPU does.
target_compile_options(atoll_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr>")

if(SKBUILD)
  install(TARGETS atoll_cuda LIBRARY DESTINATION atoll)
endif()
