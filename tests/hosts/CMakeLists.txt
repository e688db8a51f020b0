# Simulated hosts. Each C++ test puts its two sides on host0 and host1, in processes of their own.
find_library(SYSTEM_RDMACM rdmacm REQUIRED)

anyverbs_add_test_program(hosts-tests faults_test.cpp ports_test.cpp ../cm/ids.cpp)
target_link_libraries(hosts-tests PRIVATE anyverbs::anyverbs ${SYSTEM_RDMACM})
foreach(link infiniband ethernet)
    anyverbs_add_test(hosts-${link} hosts-tests OPTIONS --host 1 --link ${link} --nic generic,generic --quiet
                      ARGS --gtest_brief=1)
    set_tests_properties(hosts-${link} PROPERTIES ENVIRONMENT "TEST_HOSTS=host1 127.100.0.2 host0 127.100.0.1")
endforeach()

if(NOT ANYVERBS_SANITIZE)
    add_executable(confined confined.cpp)
    anyverbs_add_pytest(hosts-command)
    set_tests_properties(hosts-command PROPERTIES TIMEOUT 400)
endif()
