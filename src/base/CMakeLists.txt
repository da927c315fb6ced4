target_sources(atoll PRIVATE hash.cc log.cc tensor.cc thread_pool.cc)
