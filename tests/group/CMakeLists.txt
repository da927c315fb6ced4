atoll_add_test(group_test calls_test.cc trees_test.cc)
