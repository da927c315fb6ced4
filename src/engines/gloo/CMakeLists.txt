target_sources(atoll PRIVATE engine.cc load.cc rendezvous.cc route.cc)

find_path(GLOO_INCLUDE_DIR gloo/transport/tcp/device.h)
find_library(GLOO_LIBRARY gloo)
if(NOT GLOO_INCLUDE_DIR OR NOT GLOO_LIBRARY)
  message(STATUS "Building without the gloo module")
  return()
endif()

atoll_add_module(atoll_gloo collectives.cc connection.cc mesh.cc module.cc pipe.cc
  ${PROJECT_SOURCE_DIR}/src/base/tensor.cc)
set_target_properties(atoll_gloo PROPERTIES UNITY_BUILD ON)
target_include_directories(atoll_gloo SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
target_link_libraries(atoll_gloo PRIVATE ${GLOO_LIBRARY})
