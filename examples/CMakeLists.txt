add_executable(fit_line fit_line.cc)
target_link_libraries(fit_line PRIVATE atoll::atoll)
