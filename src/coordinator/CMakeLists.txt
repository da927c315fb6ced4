target_sources(atoll PRIVATE
  atomic_block.cc client.cc invite.cc line.cc link_reports.cc lockstep_round.cc machine.cc
  messages.cc roster.cc round.cc run.cc server.cc store.cc)
