# Every library comes from the system. A missing one is reported with its Debian package.

macro(atoll_find_package name debian_package)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    list(APPEND atoll_missing ${debian_package})
  endif()
endmacro()

macro(atoll_find_header name header debian_package)
  find_path(${name}_INCLUDE_DIR ${header})
  if(NOT ${name}_INCLUDE_DIR)
    list(APPEND atoll_missing ${debian_package})
  endif()
endmacro()

find_package(Threads REQUIRED)
atoll_find_package(hwy libhwy-dev)
atoll_find_package(OpenSSL libssl-dev 3)
atoll_find_package(fmt libfmt-dev 9)
atoll_find_package(spdlog libspdlog-dev)
atoll_find_package(nlohmann_json nlohmann-json3-dev)
atoll_find_header(ASIO asio/io_context.hpp libasio-dev)
atoll_find_header(XXHASH xxhash.h libxxhash-dev)
atoll_find_header(CLI11 CLI/CLI.hpp libcli11-dev)
atoll_find_package(PkgConfig pkgconf)
# Only the program links it. Its flags say how the library was built, which its classes depend on.
if(PkgConfig_FOUND)
  pkg_check_modules(HTTPLIB QUIET IMPORTED_TARGET cpp-httplib)
endif()
if(NOT HTTPLIB_FOUND)
  list(APPEND atoll_missing libcpp-httplib-dev)
endif()
if(ATOLL_DEVELOP)
  atoll_find_package(GTest libgtest-dev)
  atoll_find_package(rapidcheck librapidcheck-dev)
endif()

if(atoll_missing)
  list(JOIN atoll_missing " " atoll_missing)
  message(FATAL_ERROR "Some libraries are missing. On Debian or Ubuntu, run:\n"
                      "  sudo apt-get install ${atoll_missing}")
endif()

add_library(atoll_dependencies INTERFACE)
target_include_directories(atoll_dependencies SYSTEM INTERFACE
  ${ASIO_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR} ${CLI11_INCLUDE_DIR})
target_compile_definitions(atoll_dependencies INTERFACE XXH_INLINE_ALL)
# What a program that uses the installed library links too. atollConfig.cmake finds them.
set(atoll_libraries hwy::hwy OpenSSL::SSL fmt::fmt spdlog::spdlog Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(atoll_dependencies INTERFACE ${atoll_libraries} nlohmann_json::nlohmann_json)
