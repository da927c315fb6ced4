# Copy this folder anywhere, and build it against an installed Atoll:
#
#     cmake -B build -DCMAKE_PREFIX_PATH=PREFIX -DCMAKE_BUILD_TYPE=Release && cmake --build build

cmake_minimum_required(VERSION 3.22)
project(fashion LANGUAGES CXX)

find_package(atoll 0.1 REQUIRED)
find_package(ZLIB REQUIRED)

add_executable(fashion fashion.cc)
target_link_libraries(fashion PRIVATE atoll::atoll ZLIB::ZLIB)
