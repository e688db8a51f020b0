cmake_minimum_required(VERSION 3.25)
project(anyverbs VERSION 0.1.0 DESCRIPTION "A user-space RDMA stack" LANGUAGES CXX ASM)

include(cmake/Toolchain.cmake)
include(cmake/Core.cmake)
include(cmake/Testing.cmake)

foreach(folder src/settings src/nic src/abi src/abi/verbs src/abi/rdmacm src/api src/cli src/bench src/provider)
    add_subdirectory(${folder})
endforeach()

set(ANYVERBS_PYTHON "" CACHE FILEPATH "Build the Python module for this interpreter, which must have nanobind")
if(ANYVERBS_PYTHON OR SKBUILD)
    add_subdirectory(python)
endif()

include(cmake/Notices.cmake)
if(NOT SKBUILD)
    include(cmake/Package.cmake)
endif()

if(BUILD_TESTING)
    include(cmake/Cuda.cmake)
    add_subdirectory(examples/bugs)
    foreach(suite support verbs nic cm mlx5 efa ethernet roce cli abi api endpoint network hosts gpu triggered bench package
                  inspect soak fuzz kit docs)
        add_subdirectory(tests/${suite})
    endforeach()
    if(NOT ANYVERBS_SANITIZE)
        add_subdirectory(bench)
        add_subdirectory(kit)
    endif()
    add_subdirectory(examples/cpp EXCLUDE_FROM_ALL)  # The tests build them against an installation.
endif()
