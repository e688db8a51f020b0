# Endpoint and the libfabric provider, on each transport. Suites named Datagram* pass on any device.
anyverbs_add_test_program(endpoint-tests failures_test.cpp table_test.cpp transfers_test.cpp)
target_link_libraries(endpoint-tests PRIVATE anyverbs::anyverbs)
anyverbs_add_test(endpoint-efa endpoint-tests OPTIONS --nic efa --reorder --seed 7)
anyverbs_add_test(endpoint-mlx5 endpoint-tests OPTIONS --nic mlx5 --link ethernet)
anyverbs_add_test(endpoint-generic endpoint-tests OPTIONS --nic generic ARGS --gtest_filter=Datagram*)

# tests/interop also runs this one on libfabric 2.6, and on its efa-direct.
if(TARGET anyverbs-fi)
    find_library(SYSTEM_LIBFABRIC fabric REQUIRED)
    anyverbs_add_test_program(fabric-tests
        fabric/accelerators_test.cpp fabric/device_faults_test.cpp fabric/offers_test.cpp fabric/queues_test.cpp fabric/transfers_test.cpp)
    target_include_directories(fabric-tests PRIVATE ${PROJECT_SOURCE_DIR}/include)
    target_link_libraries(fabric-tests PRIVATE ${SYSTEM_LIBFABRIC})
    add_dependencies(fabric-tests anyverbs-fi)
    foreach(nic efa mlx5)
        anyverbs_add_test(fabric-${nic} fabric-tests OPTIONS --nic ${nic})
        # It keeps libfabric from trying its other providers, some of which leak.
        set_tests_properties(fabric-${nic} PROPERTIES ENVIRONMENT FI_PROVIDER=anyverbs)
        anyverbs_use_stand_in(fabric-${nic})
    endforeach()
    # The run on mlx5 still finds any leak of ours that libfabric allocated.
    set_property(TEST fabric-efa APPEND PROPERTY
        ENVIRONMENT LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/efa-leaks.txt)
endif()
