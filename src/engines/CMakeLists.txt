target_sources(atoll PRIVATE
  stream/local_port.cc stream/memory_link.cc stream/network_link.cc stream/stream_engine.cc)
