# Defines atoll::atoll. The library is static, so a program links what it depends on.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(hwy)
find_dependency(OpenSSL 3)
find_dependency(fmt 9)
find_dependency(spdlog)

if(NOT TARGET atoll::atoll)
  include("${CMAKE_CURRENT_LIST_DIR}/atollTargets.cmake")
  # By this entry of its run path, a program finds the modules and the coordinator's program.
  get_filename_component(atoll_MODULE_DIR "${CMAKE_CURRENT_LIST_DIR}/../../atoll" ABSOLUTE)
  target_link_options(atoll::atoll INTERFACE "LINKER:-rpath,${atoll_MODULE_DIR}")
endif()
