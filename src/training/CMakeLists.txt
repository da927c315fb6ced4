target_sources(atoll PRIVATE
  buckets.cc buffers.cc data_parallel.cc diloco.cc donor.cc follower.cc frozen.cc handover.cc
  member.cc run.cc saver.cc shared_model.cc tensors.cc termination.cc updates.cc)
