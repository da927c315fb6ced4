set(ATOLL_MODULES atoll_cuda atoll_nccl atoll_openmpi atoll_mpich atoll_gloo CACHE INTERNAL "")

# A module that the core loads from beside itself.
function(atoll_add_module name)
  add_library(${name} MODULE ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${name} PRIVATE ATOLL_VERSION="${PROJECT_VERSION}")
  target_link_libraries(${name} PRIVATE fmt::fmt Threads::Threads)
  target_link_options(${name} PRIVATE LINKER:--as-needed LINKER:--no-undefined)
  set_target_properties(${name} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  if(SKBUILD)
    install(TARGETS ${name} LIBRARY DESTINATION atoll)
  endif()
endfunction()

# The core looks for its modules beside the program that it is linked into.
function(atoll_put_modules_beside target)
  get_target_property(directory ${target} RUNTIME_OUTPUT_DIRECTORY)
  if(NOT directory)
    get_target_property(directory ${target} BINARY_DIR)
  endif()
  foreach(module IN LISTS ATOLL_MODULES)
    if(TARGET ${module})
      add_custom_target(${target}_${module}
        COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:${module}> ${directory}/
        DEPENDS ${module})
      add_dependencies(${target} ${target}_${module})
    endif()
  endforeach()
endfunction()
