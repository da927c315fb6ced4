atoll_add_test(coordinator_test formats_test.cc machine_test.cc)
