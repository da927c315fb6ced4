target_sources(atoll PRIVATE built_in.cc custom.cc gap.cc topology.cc weights.cc)
