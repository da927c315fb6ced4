target_sources(atoll PRIVATE
  buckets.cc buffers.cc data_parallel.cc defense.cc diloco.cc donor.cc flat.cc flight.cc follower.cc frozen.cc
  gossip.cc gossip_circle.cc gossip_mixer.cc gossip_post.cc gossip_screen.cc handover.cc host.cc member.cc panel.cc
  panel_shards.cc panel_zeno.cc probe.cc run.cc saver.cc schedule.cc shared_model.cc sharer.cc spool.cc
  tensors.cc termination.cc updates.cc visit.cc)
