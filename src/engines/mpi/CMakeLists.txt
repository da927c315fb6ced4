target_sources(atoll PRIVATE engine.cc load.cc)

# MPI has two binary interfaces in wide use, so the one source makes a module for each.
function(atoll_add_mpi name)
  if(PKG_CONFIG_FOUND)
    pkg_search_module(${name} QUIET IMPORTED_TARGET ${ARGN})
  endif()
  if(NOT TARGET PkgConfig::${name})
    message(STATUS "Building without the ${name} module")
    return()
  endif()
  atoll_add_module(atoll_${name} collectives.cc job.cc module.cc pipe.cc
    ${PROJECT_SOURCE_DIR}/src/base/tensor.cc)
  set_target_properties(atoll_${name} PROPERTIES UNITY_BUILD ON)
  target_compile_definitions(atoll_${name} PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  target_link_libraries(atoll_${name} PRIVATE PkgConfig::${name})
endfunction()

find_package(PkgConfig QUIET)
atoll_add_mpi(openmpi ompi-c)
atoll_add_mpi(mpich mpich impi)
