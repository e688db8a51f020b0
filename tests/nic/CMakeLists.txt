# What only the software NIC promises. Every test opens the device in a child, which may change the settings first.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
anyverbs_add_test_program(nic-tests ${sources})
find_library(SYSTEM_RDMACM rdmacm REQUIRED)
target_link_libraries(nic-tests PRIVATE ${SYSTEM_RDMACM})

anyverbs_add_test(nic nic-tests OPTIONS --nic generic --nic generic ARGS --gtest_brief=1 --gtest_filter=-Huge.*)
# It needs 4 GiB, and the sanitizers would multiply that.
if(NOT ANYVERBS_SANITIZE)
    anyverbs_add_test(nic.huge nic-tests ARGS --gtest_filter=Huge.*)
endif()
