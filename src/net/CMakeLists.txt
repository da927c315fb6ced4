target_sources(atoll PRIVATE
  address.cc channel.cc frame.cc
  real/endpoint.cc real/fd.cc real/loop.cc real/real_env.cc real/shared_memory.cc
  real/tcp_dial.cc real/tcp_listen.cc real/tls.cc)
