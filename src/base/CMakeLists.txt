target_sources(atoll PRIVATE hash.cc log.cc module.cc tensor.cc thread_pool.cc)
