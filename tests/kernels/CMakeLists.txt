atoll_add_test(kernels_test
  convert_test.cc device_test.cc fragments_test.cc numbers_test.cc reduce_test.cc robust_test.cc round_test.cc
  sparse_test.cc state_test.cc support.cc thread_pool_test.cc verdict_test.cc)
atoll_put_modules_beside(kernels_test)

# The GPU tests run again, with no device, from a folder where a fake takes the module's place.
set(fake ${CMAKE_CURRENT_BINARY_DIR}/fake_gpu)
add_library(kernels_fake_gpu MODULE fake_gpu.cc)
set_target_properties(kernels_fake_gpu PROPERTIES
  OUTPUT_NAME atoll_cuda LIBRARY_OUTPUT_DIRECTORY ${fake})
target_include_directories(kernels_fake_gpu PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(kernels_fake_gpu PRIVATE atoll atoll_dependencies)
add_dependencies(kernels_test kernels_fake_gpu)
add_custom_command(TARGET kernels_test POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:kernels_test> ${fake})
add_test(NAME kernels_staging_test COMMAND ${fake}/kernels_test --gtest_filter=*/Gpu*)
set_tests_properties(kernels_staging_test PROPERTIES TIMEOUT 600 ENVIRONMENT ATOLL_TEST_GPU=1)
