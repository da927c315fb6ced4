target_sources(atoll PRIVATE
  device_engine.cc open_engine.cc window_link.cc
  stream/local_port.cc stream/memory_link.cc stream/network_link.cc stream/pathfinder.cc
  stream/ring_copier.cc stream/stream_engine.cc)

add_subdirectory(gloo)
add_subdirectory(mpi)

if(TARGET atoll_cuda)
  find_path(NCCL_INCLUDE_DIR nccl.h
    HINTS ${CUDAToolkit_INCLUDE_DIRS})
  if(NCCL_INCLUDE_DIR)
    add_subdirectory(nccl)
  endif()
endif()
