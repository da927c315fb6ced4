target_sources(atoll PRIVATE
  atomic_block.cc client.cc invite.cc line.cc link_reports.cc machine.cc messages.cc roster.cc
  round.cc run.cc server.cc store.cc)
