target_sources(atoll PRIVATE
  device.cc gpu_module.cc layout.cc replica.cc
  cpu/pages.cc cpu/passes.cc cpu/reduce.cc cpu/replica.cc)
