# What only the software NIC promises. Every test opens the device in a child, which may change the settings first.
add_executable(nic-tests confinement.cpp connectx_test.cpp fabric_test.cpp footprint_test.cpp inspect_test.cpp mishaps_test.cpp
                         routes_test.cpp)
target_link_libraries(nic-tests PRIVATE test-support ${CMAKE_DL_LIBS})
target_compile_options(nic-tests PRIVATE -O0 -g1)

anyverbs_add_test(nic nic-tests OPTIONS --nic generic --nic generic ARGS --gtest_brief=1 --gtest_filter=-Huge.*)
# It needs 4 GiB, and the sanitizers would multiply that.
if(NOT ANYVERBS_SANITIZE)
    anyverbs_add_test(nic.huge nic-tests ARGS --gtest_filter=Huge.*)
endif()
