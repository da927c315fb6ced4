# The package for find_package(atoll): the library, its headers, the modules and the program.

include(CMakePackageConfigHelpers)

# A wheel has its own layout, so pip's build installs these only for `--component cpp`.
set(part COMPONENT cpp)
if(SKBUILD)
  list(APPEND part EXCLUDE_FROM_ALL)
endif()

foreach(library IN LISTS atoll_libraries)
  target_link_libraries(atoll INTERFACE $<INSTALL_INTERFACE:$<LINK_ONLY:${library}>>)
endforeach()

# The folders are fixed, since the core finds bin from lib/atoll and the reverse.
install(TARGETS atoll EXPORT atoll ARCHIVE DESTINATION lib/atoll ${part}
        INCLUDES DESTINATION include)
install(TARGETS atoll_program RUNTIME DESTINATION bin ${part})
install(DIRECTORY include/atoll DESTINATION include ${part})
foreach(module IN LISTS ATOLL_MODULES)
  if(TARGET ${module})
    install(TARGETS ${module} LIBRARY DESTINATION lib/atoll ${part})
  endif()
endforeach()

install(EXPORT atoll NAMESPACE atoll:: FILE atollTargets.cmake DESTINATION lib/cmake/atoll ${part})
write_basic_package_version_file(atollConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/atollConfig.cmake ${PROJECT_BINARY_DIR}/atollConfigVersion.cmake
        DESTINATION lib/cmake/atoll ${part})
