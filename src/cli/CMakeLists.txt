add_executable(atoll_program
  access.cc agent.cc agent_protocol.cc bench.cc coordinate.cc etcd.cc etcd_member.cc export.cc
  gpus.cc host_list.cc hosted_coordinator.cc joining.cc launch.cc local_peers.cc main.cc measure.cc
  process.cc relay.cc remote_host.cc serve.cc ssh.cc standby.cc supervisor.cc term.cc)
set_target_properties(atoll_program PROPERTIES
  OUTPUT_NAME atoll RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(atoll_program PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(atoll_program PRIVATE ATOLL_VERSION="${PROJECT_VERSION}")
target_link_libraries(atoll_program PRIVATE atoll atoll_dependencies PkgConfig::HTTPLIB)

if(SKBUILD)
  install(TARGETS atoll_program DESTINATION ${SKBUILD_SCRIPTS_DIR})
endif()
