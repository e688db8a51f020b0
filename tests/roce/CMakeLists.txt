# The RoCEv2 link over a simulated network and clock, and the requester and the responder alone. These link the core's
# objects, to replace its sockets or a whole link.

add_executable(roce-tests paths_test.cpp protocol_test.cpp packets_test.cpp listening_test.cpp requester_test.cpp
                          responder_test.cpp simulation.cpp fuzz_targets.cpp)
anyverbs_compile_as_test(roce-tests)
target_precompile_headers(roce-tests REUSE_FROM test-headers)
target_link_libraries(roce-tests PRIVATE GTest::gtest_main)
anyverbs_embed_core(roce-tests)

# Optimising the whole core a second time would take a minute, so the release build leaves these to `./dev asan`.
get_target_property(whole_program anyverbs-nic INTERPROCEDURAL_OPTIMIZATION_RELWITHDEBINFO)
if(whole_program)
    set_target_properties(roce-tests PROPERTIES EXCLUDE_FROM_ALL ON)
else()
    add_test(NAME roce COMMAND roce-tests --gtest_brief=1)
    set_tests_properties(roce PROPERTIES TIMEOUT 300)
endif()

if(ANYVERBS_SANITIZE MATCHES fuzzer-no-link)
    add_executable(fuzzer fuzzer.cpp simulation.cpp fuzz_targets.cpp)
    target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
    anyverbs_embed_core(fuzzer)
else()
    add_library(fuzzer OBJECT EXCLUDE_FROM_ALL fuzzer.cpp)  # For the linter.
endif()
