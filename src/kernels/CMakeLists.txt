target_sources(atoll PRIVATE
  columns.cc device.cc fragments.cc layout.cc replica.cc replica_base.cc sparse.cc
  cpu/columns.cc cpu/convert.cc cpu/mix.cc cpu/pages.cc cpu/passes.cc cpu/reduce.cc cpu/replica.cc
  cpu/sparsify.cc cpu/weighted_sum.cc
  gpu/module.cc gpu/replica.cc gpu/staging.cc)
