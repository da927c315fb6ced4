add_executable(fit_line fit_line.cc)
target_link_libraries(fit_line PRIVATE atoll::atoll)

# A project of its own, which a test builds against the installed package. This is for the linter.
find_package(ZLIB QUIET)
if(ZLIB_FOUND)
  add_executable(fashion EXCLUDE_FROM_ALL cpp/fashion.cc)
  target_link_libraries(fashion PRIVATE atoll::atoll ZLIB::ZLIB)
endif()
