# One GoogleTest program for each layer. Tests see the private headers. Like a layer's, their
# files compile together, so their private names must differ.
function(atoll_add_test name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${name} PRIVATE -O1)
  target_link_libraries(${name} PRIVATE atoll atoll_dependencies GTest::gtest_main)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

add_subdirectory(kernels)
add_subdirectory(coordinator)
add_subdirectory(engines)
add_subdirectory(group)
add_subdirectory(simulation)

add_executable(mixed_peer python/mixed_peer.cc)
target_link_libraries(mixed_peer PRIVATE atoll::atoll)
