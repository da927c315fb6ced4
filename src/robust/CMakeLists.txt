target_sources(atoll PRIVATE call.cc cloud.cc faults.cc plan.cc rule.cc zeno.cc)
