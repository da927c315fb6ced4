atoll_add_test(kernels_test
  device_test.cc numbers_test.cc reduce_test.cc round_test.cc state_test.cc support.cc
  thread_pool_test.cc verdict_test.cc)
