target_sources(atoll PRIVATE buffers.cc diloco.cc frozen.cc shared_model.cc trainer.cc
  updates.cc)
