# Behaviour that any RDMA device should show. The same program runs on other devices: see docs/testing.md.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
anyverbs_add_test_program(verbs-tests ${sources})

set(arguments --ordinary-user --gtest_brief=1)
# Each sanitizer takes one variant: direct copies for addresses, and the NIC thread's routes for races.
if(ANYVERBS_SANITIZE STREQUAL thread)
    anyverbs_add_test(verbs.no-direct-copy verbs-tests OPTIONS --link ethernet --direct-copy off ARGS ${arguments})
else()
    anyverbs_add_test(verbs.infiniband verbs-tests OPTIONS --link infiniband ARGS ${arguments})
endif()
if(NOT ANYVERBS_SANITIZE)
    anyverbs_add_test(verbs.ethernet verbs-tests OPTIONS --link ethernet ARGS ${arguments})
    anyverbs_add_test(verbs.no-direct-copy verbs-tests OPTIONS --direct-copy off ARGS ${arguments})
endif()
# ConnectX holds small payloads in its completions.
anyverbs_add_test(verbs.mlx5-pinning verbs-tests OPTIONS --nic mlx5 ARGS ${arguments} --gtest_filter=Pinning*)
