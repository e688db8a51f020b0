# The connection manager, through librdmacm's ABI.
find_library(SYSTEM_RDMACM rdmacm REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
anyverbs_add_test_program(cm-tests ${sources})
target_link_libraries(cm-tests PRIVATE ${SYSTEM_RDMACM})

foreach(link infiniband ethernet)
    anyverbs_add_test(cm-${link} cm-tests OPTIONS --link ${link} --nic generic --nic generic ARGS --ordinary-user)
endforeach()
