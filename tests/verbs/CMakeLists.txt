# Behaviour that any RDMA device should show. The same program runs on other devices: see docs/testing.md.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(verbs-tests ${sources})
target_link_libraries(verbs-tests PRIVATE test-support)
# The time goes into the library and the helpers; optimising the assertions would only slow the build.
target_compile_options(verbs-tests PRIVATE -O0 -g1)

set(arguments --gtest_brief=1)
anyverbs_add_test(verbs.infiniband verbs-tests OPTIONS --link infiniband ARGS ${arguments})
anyverbs_add_test(verbs.ethernet verbs-tests OPTIONS --link ethernet ARGS ${arguments})
anyverbs_add_test(verbs.no-direct-copy verbs-tests OPTIONS --direct-copy off ARGS ${arguments})
