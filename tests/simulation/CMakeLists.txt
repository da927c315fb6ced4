atoll_add_test(simulation_test cluster.cc collectives_test.cc network.cc training_test.cc world.cc)
