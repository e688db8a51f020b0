# What only the software NIC promises. Every test opens the device in a child, which may change the settings first.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
anyverbs_add_test_program(nic-tests ${sources})
find_library(SYSTEM_RDMACM rdmacm REQUIRED)
target_link_libraries(nic-tests PRIVATE ${SYSTEM_RDMACM})

set(need_root AnotherUser.*:FormerRoot.*)
anyverbs_add_test(nic nic-tests TIMEOUT 360 OPTIONS --nic generic --nic generic
                  ARGS --ordinary-user --gtest_brief=1 --gtest_filter=-Huge.*:Scale.*:${need_root})
anyverbs_add_test(nic.root nic-tests ARGS --gtest_filter=${need_root})
anyverbs_add_test(nic.scale nic-tests TIMEOUT 360 ARGS --ordinary-user --gtest_filter=Scale.*)
# It takes both cores, and all the descriptors that the user may have in flight.
set_tests_properties(nic.scale PROPERTIES RUN_SERIAL ON)
# It needs over 2 GiB, and the sanitizers would multiply that.
if(NOT ANYVERBS_SANITIZE)
    anyverbs_add_test(nic.huge nic-tests TIMEOUT 600 ARGS --ordinary-user --gtest_filter=Huge.*)
    # Single steps take seconds of processor time here, and microseconds in other tests.
    set_tests_properties(nic.huge PROPERTIES ENVIRONMENT TEST_PATIENCE_SECONDS=60)
endif()
