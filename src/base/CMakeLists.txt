target_sources(atoll PRIVATE tensor.cc)
