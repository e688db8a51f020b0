# How test programs are built, and registered with ctest.

option(BUILD_TESTING "Build the tests and benchmarks" ON)
if(NOT BUILD_TESTING)
    return()
endif()

enable_testing()
find_package(GTest REQUIRED)

# All test programs share one precompiled header, so they must share the options that it depends on. The time of a test
# goes into the library and the helpers; optimising the assertions would only slow the build, and so would
# checking them for undefined behaviour.
function(anyverbs_compile_as_test target)
    target_compile_options(${target} PRIVATE -O0 -g1 -fno-sanitize=undefined)
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
endfunction()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cpp CONTENT "")
add_library(test-headers OBJECT ${PROJECT_BINARY_DIR}/empty.cpp)
target_link_libraries(test-headers PRIVATE GTest::gtest)
anyverbs_compile_as_test(test-headers)
anyverbs_precompile(test-headers <fstream> <future> <random> <thread> <gtest/gtest.h>)

# anyverbs_add_test_program(<target> <source>...)
#
# A GoogleTest program with the helpers and the main() of tests/support. Give it no other -O or -g option.
function(anyverbs_add_test_program target)
    add_executable(${target} ${ARGN})
    target_link_libraries(${target} PRIVATE test-support ${CMAKE_DL_LIBS})
    anyverbs_compile_as_test(${target})
    target_precompile_headers(${target} REUSE_FROM test-headers)
endfunction()

# anyverbs_embed_core(<target>): links the objects of the software NIC, and all that they need.
function(anyverbs_embed_core target)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:anyverbs-nic>)
    get_target_property(libraries anyverbs-nic LINK_LIBRARIES)
    list(FILTER libraries EXCLUDE REGEX "^::@")  # CMake's marks for the folder that named a library.
    target_link_libraries(${target} PRIVATE ${libraries})
endfunction()

# anyverbs_add_test(<name> <target> [TIMEOUT <seconds>] [OPTIONS <launcher option>...] [ARGS <argument>...])
#
# Runs the program <target> under `anyverbs run`, on a fabric that no other test or build folder shares.
function(anyverbs_add_test name target)
    cmake_parse_arguments(PARSE_ARGV 2 test "" TIMEOUT "OPTIONS;ARGS")
    if(test_UNPARSED_ARGUMENTS)
        message(FATAL_ERROR "anyverbs_add_test(${name}): unexpected arguments: ${test_UNPARSED_ARGUMENTS}")
    endif()
    if(NOT test_TIMEOUT)
        set(test_TIMEOUT 180)
    endif()
    string(SHA1 digest "${PROJECT_BINARY_DIR}/${name}")
    string(SUBSTRING ${digest} 0 12 digest)
    add_test(NAME ${name} COMMAND ${PROJECT_BINARY_DIR}/bin/anyverbs run --fabric test-${digest} ${test_OPTIONS}
                                  -- $<TARGET_FILE:${target}> ${test_ARGS})
    set_tests_properties(${name} PROPERTIES TIMEOUT ${test_TIMEOUT})
endfunction()

# anyverbs_add_pytest(<name>): runs the Python tests of the current folder, which start the command themselves.
function(anyverbs_add_pytest name)
    add_test(NAME ${name} COMMAND /usr/bin/python3 -m pytest -q -ra -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(${name} PROPERTIES TIMEOUT 180 ENVIRONMENT ANYVERBS_BUILD=${PROJECT_BINARY_DIR})
endfunction()
