target_sources(atoll PRIVATE
  address.cc bundle.cc channel.cc frame.cc meter.cc relay.cc spread.cc tether.cc tunnel.cc
  real/endpoint.cc real/fd.cc real/loop.cc real/real_env.cc real/real_files.cc real/shared_memory.cc
  real/tcp_dial.cc real/tcp_listen.cc real/tcp_socket.cc real/tls.cc)
