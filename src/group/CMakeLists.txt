target_sources(atoll PRIVATE
  call.cc collectives.cc connect.cc device_collectives.cc device_links.cc direct_reduce.cc
  group.cc run_collective.cc session.cc session_halts.cc
  staging.cc transfer.cc wire.cc)
