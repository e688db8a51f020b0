# What happens only between hosts. tests/interop/roce builds the networks and runs these, so ctest does not.
anyverbs_add_test_program(network-tests dialogue_test.cpp differential_test.cpp forged_test.cpp interface_test.cpp
                          traffic_test.cpp)
if(ANYVERBS_SANITIZE)
    set_target_properties(network-tests PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
