atoll_add_test(simulation_test checkpoint_test.cc cluster.cc collectives_test.cc disk.cc long_links_test.cc network.cc
  data_parallel_test.cc gossip_test.cc guests_test.cc scale_test.cc staging_test.cc streaming_test.cc training.cc training_test.cc tunnels_test.cc
  windows_test.cc world.cc)

# Its GPU tests use the fake module, so that they run everywhere.
add_dependencies(simulation_test kernels_fake_gpu)
add_custom_command(TARGET simulation_test POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:kernels_fake_gpu> $<TARGET_FILE_DIR:simulation_test>)
