# One suite for triggered queues, run on a host stream, on a stand-in for the CUDA driver, and on a GPU.
anyverbs_add_test_program(triggered-tests
    efa_test.cpp executors_test.cpp handover_test.cpp kernels_test.cpp recovery_test.cpp sends_test.cpp waits_test.cpp wqes_test.cpp)
target_link_libraries(triggered-tests PRIVATE anyverbs::anyverbs)

set(halo_source ${PROJECT_SOURCE_DIR}/examples/triggered/halo_exchange.cpp)
add_executable(halo-exchange ${halo_source})
target_link_libraries(halo-exchange PRIVATE anyverbs::anyverbs)
anyverbs_compile_as_test(halo-exchange)

# add_triggered_test(<name> <program> <variable>=<value>...)
function(add_triggered_test name program)
    string(SHA1 digest ${PROJECT_BINARY_DIR}/${name})
    add_test(NAME ${name} COMMAND ${program})
    set_tests_properties(${name} PROPERTIES
        TIMEOUT 180 SKIP_RETURN_CODE 77 ENVIRONMENT "ANYVERBS_FABRIC=test-${digest};${ARGN}")
endfunction()

add_triggered_test(triggered triggered-tests ANYVERBS_BACKEND=software TEST_STREAM=host)
add_triggered_test(triggered-halo halo-exchange ANYVERBS_BACKEND=mlx5)

if(ANYVERBS_NVCC)
    add_triggered_test(triggered-stand-in triggered-tests ANYVERBS_BACKEND=software TEST_STREAM=stand-in)
    anyverbs_use_stand_in(triggered-stand-in)
endif()

if(ANYVERBS_NVCC AND NOT ANYVERBS_SANITIZE)
    set(kernels ${CMAKE_CURRENT_BINARY_DIR}/kernels.so)
    anyverbs_add_cuda(test-kernels ${kernels} ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu ALL OPTIONS -shared -Xcompiler -fPIC)
    anyverbs_add_cuda(halo-exchange-on-gpu ${CMAKE_CURRENT_BINARY_DIR}/halo-exchange-cuda ${halo_source} ALL)
    add_triggered_test(gpu triggered-tests TEST_STREAM=gpu TEST_KERNELS=${kernels})
    add_triggered_test(gpu-halo ${CMAKE_CURRENT_BINARY_DIR}/halo-exchange-cuda)
elseif(NOT ANYVERBS_SANITIZE)
    add_test(NAME gpu COMMAND sh -c "echo 'Skipped: the tests for a GPU need nvcc, which was not found.' && exit 77")
    set_tests_properties(gpu PROPERTIES SKIP_RETURN_CODE 77)
endif()
