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
    # The first setting lets it cache what uses a precompiled header. The second saves a preprocessor run on a miss.
    set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros CCACHE_DEPEND=1 ${CCACHE})
endif()

# Designated initialisers of the verbs structs leave most fields zero on purpose.
set(warnings -Wall -Wextra -Wshadow -Wformat=2 -Wimplicit-fallthrough -Wnon-virtual-dtor -Woverloaded-virtual
             -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 21)
    list(APPEND warnings -Wno-unnecessary-virtual-specifier)  # GCC asks for those destructors.
endif()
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
    add_compile_definitions(ANYVERBS_SANITIZED)
endif()

# The build tree has the shape of an installation: the command finds ../lib/anyverbs from where it is.
set(ANYVERBS_LIBRARY_SUBDIR lib/anyverbs)
set(ANYVERBS_LIBRARY_DIR ${PROJECT_BINARY_DIR}/${ANYVERBS_LIBRARY_SUBDIR})

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_path(RDMA_INCLUDE_DIR infiniband/verbs.h REQUIRED)
include_directories(SYSTEM ${RDMA_INCLUDE_DIR})

# Link this instead of fmt::fmt, and include <fmt/core.h>. Distributions ship no static fmt, and as a header-only
# library it adds half a second to every source.
add_library(anyverbs-fmt STATIC ${CMAKE_CURRENT_LIST_DIR}/fmt.cpp)
set_target_properties(anyverbs-fmt PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON UNSANITIZED ON)
target_compile_options(anyverbs-fmt PRIVATE -O1 -g1 -ffunction-sections -fdata-sections)
target_include_directories(anyverbs-fmt SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)

# anyverbs_precompile(<target> [<header>...])
#
# Precompiles the common standard headers, and any others named, such as <fmt/core.h>. It pays from about six sources
# on. Sources must still include what they use: the linter reads them without this.
function(anyverbs_precompile target)
    target_precompile_headers(${target} PRIVATE
        <algorithm> <array> <atomic> <chrono> <deque> <functional> <list> <map> <memory> <mutex> <optional> <span>
        <stdexcept> <string> <string_view> <unordered_map> <vector> ${ARGN})
endfunction()
