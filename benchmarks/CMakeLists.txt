add_executable(allreduce allreduce.cc)
target_link_libraries(allreduce PRIVATE atoll::atoll)
add_subdirectory(kernels)
