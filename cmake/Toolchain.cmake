# Language level, warnings, sanitizers and output folders, for every target.

set(ANYVERBS_SANITIZE "" CACHE STRING "The value of -fsanitize=, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "The kind of build" FORCE)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

# Designated initialisers of the verbs structs leave most fields zero on purpose.
set(warnings -Wall -Wextra -Wshadow -Wformat=2 -Wimplicit-fallthrough -Wnon-virtual-dtor -Woverloaded-virtual
             -Wno-missing-field-initializers)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
include_directories(${PROJECT_SOURCE_DIR}/src)

if(ANYVERBS_SANITIZE)
    # A target that is loaded into unsanitized programs opts out by setting the property UNSANITIZED.
    set(sanitized "$<NOT:$<BOOL:$<TARGET_PROPERTY:UNSANITIZED>>>")
    set(flags -fsanitize=${ANYVERBS_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    # The vptr check opens a pipe, and so reports every virtual call in the tests that use up all descriptors.
    list(APPEND flags -fno-sanitize=vptr)
    add_compile_options("$<${sanitized}:${flags}>" "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-tsan>")
    add_link_options("$<${sanitized}:-fsanitize=${ANYVERBS_SANITIZE}>")
endif()

# The build tree has the shape of an installation: the command finds ../lib/anyverbs from where it is.
set(ANYVERBS_LIBRARY_SUBDIR lib/anyverbs)
set(ANYVERBS_LIBRARY_DIR ${PROJECT_BINARY_DIR}/${ANYVERBS_LIBRARY_SUBDIR})

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_path(RDMA_INCLUDE_DIR infiniband/verbs.h REQUIRED)
include_directories(SYSTEM ${RDMA_INCLUDE_DIR})
