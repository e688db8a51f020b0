# What happens only between hosts. tests/interop/roce builds the networks and runs these, so ctest does not.
if(NOT ANYVERBS_SANITIZE)
    anyverbs_add_test_program(network-tests forged_test.cpp traffic_test.cpp)
endif()
