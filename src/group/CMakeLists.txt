target_sources(atoll PRIVATE
  array_reduction.cc arrays.cc broadcasting.cc calls.cc choice.cc collectives.cc connect.cc
  description.cc device_collectives.cc device_links.cc direct_reduce.cc dispatcher.cc gathering.cc
  group.cc handle.cc mailbox.cc message.cc
  meeting.cc mixing.cc neighbors.cc opening.cc parcel.cc port.cc reducing.cc relay.cc
  session.cc session_halts.cc session_joining.cc spawn.cc staging.cc team.cc transfer.cc trees.cc wire.cc)
target_sources(atoll PRIVATE
  window.cc window_neighbor.cc window_service.cc window_state.cc window_values.cc)
