target_sources(atoll PRIVATE
  atlas.cc box.cc bridge.cc crossing.cc depot.cc intercom.cc island.cc rank.cc shards.cc stand_in.cc)
