target_sources(atoll PRIVATE
  board.cc bootstrap.cc coordinator_process.cc host_socket.cc job.cc mpirun.cc program.cc
  shared_folder.cc srun.cc torch_store.cc torchrun.cc wait.cc)

# A user's program has no `atoll` beside it, so it also looks where this build puts one.
set_source_files_properties(program.cc TARGET_DIRECTORY atoll PROPERTIES COMPILE_DEFINITIONS
  "ATOLL_INSTALL_FOLDER=\"$<$<NOT:$<BOOL:${SKBUILD}>>:${CMAKE_INSTALL_PREFIX}/bin>\";ATOLL_BUILD_FOLDER=\"${PROJECT_BINARY_DIR}\"")
