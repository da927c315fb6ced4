target_sources(atoll PRIVATE
  atomic_block.cc client.cc grants.cc guest_list.cc invite.cc line.cc link_reports.cc lockstep_round.cc machine.cc
  messages.cc pacer.cc recovery.cc relay.cc roster.cc round.cc run.cc run_founding.cc
  server.cc store.cc)
