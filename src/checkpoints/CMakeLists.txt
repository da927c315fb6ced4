target_sources(atoll PRIVATE export.cc file.cc folder.cc safetensors.cc)
