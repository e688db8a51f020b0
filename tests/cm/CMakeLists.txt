# The connection manager, through librdmacm's ABI.
find_library(SYSTEM_RDMACM rdmacm REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
anyverbs_add_test_program(cm-tests ${sources})
target_link_libraries(cm-tests PRIVATE ${SYSTEM_RDMACM})

foreach(link infiniband ethernet)
    anyverbs_add_test(cm-${link} cm-tests OPTIONS --link ${link} --nic generic --nic generic ARGS --ordinary-user)
endforeach()

# Each of these chooses its settings in a process of its own, so nothing may have loaded a device before it.
anyverbs_add_test_program(cm-inspected-tests ids.cpp inspected/chaos_test.cpp inspected/misuse_test.cpp
                          inspected/remedies_test.cpp)
target_link_libraries(cm-inspected-tests PRIVATE ${SYSTEM_RDMACM})
anyverbs_add_test(cm-inspected cm-inspected-tests ARGS --ordinary-user)
