cmake_minimum_required(VERSION 3.25)
project(anyverbs VERSION 0.1.0 DESCRIPTION "A user-space RDMA stack" LANGUAGES CXX ASM)

include(cmake/Toolchain.cmake)
include(cmake/Core.cmake)
include(cmake/Testing.cmake)

foreach(folder src/settings src/nic src/abi src/abi/verbs src/abi/rdmacm src/api src/cli src/provider)
    add_subdirectory(${folder})
endforeach()

set(ANYVERBS_PYTHON "" CACHE FILEPATH "Build the Python module for this interpreter, which must have nanobind")
if(ANYVERBS_PYTHON OR SKBUILD)
    add_subdirectory(python)
endif()

if(BUILD_TESTING)
    include(cmake/Cuda.cmake)
    foreach(folder tests/support tests/verbs tests/nic tests/cm tests/mlx5 tests/efa tests/roce tests/cli tests/abi
                   tests/api tests/endpoint tests/network)
        add_subdirectory(${folder})
    endforeach()
    if(NOT ANYVERBS_SANITIZE)
        add_subdirectory(bench)
    endif()
    add_subdirectory(examples/cpp EXCLUDE_FROM_ALL)  # The tests build them against an installation.
    add_subdirectory(tests/triggered)
endif()
