target_sources(atoll PRIVATE
  call.cc collectives.cc connect.cc direct_reduce.cc group.cc session.cc session_halts.cc
  staging.cc transfer.cc wire.cc)
