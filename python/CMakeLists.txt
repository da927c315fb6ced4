find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(sources bindings/array.cc bindings/group.cc bindings/island.cc bindings/module.cc
            bindings/recycling.cc
            bindings/robust.cc bindings/runs.cc bindings/topology.cc bindings/window.cc)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE atoll)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _core DESTINATION atoll)

if(ATOLL_DEVELOP)
  # The same module for any Python from 3.10, which scripts/pack-gpu takes to other machines.
  nanobind_add_module(_core_abi3 NOMINSIZE NB_SUPPRESS_WARNINGS BACKEND_MODULE nanobind_backend
                      ${sources})
  target_link_libraries(_core_abi3 PRIVATE atoll)
  target_include_directories(_core_abi3 PRIVATE ${PROJECT_SOURCE_DIR}/src)
  set_target_properties(_core_abi3 PROPERTIES
    OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/abi3
    EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)
endif()
