# The connection manager, through librdmacm's ABI.
find_library(SYSTEM_RDMACM rdmacm REQUIRED)

add_executable(cm-tests
    addresses_test.cpp connections_test.cpp datagrams_test.cpp endpoints_test.cpp ids.cpp processes_test.cpp)
target_link_libraries(cm-tests PRIVATE test-support ${SYSTEM_RDMACM} ${CMAKE_DL_LIBS})

foreach(link infiniband ethernet)
    anyverbs_add_test(cm-${link} cm-tests OPTIONS --link ${link} --nic generic --nic generic)
endforeach()
