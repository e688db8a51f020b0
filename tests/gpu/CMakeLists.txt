# GPU memory, on a stand-in for the CUDA driver and on a GPU. The tests of other folders use the stand-in too.
anyverbs_add_test_program(gpu-tests memory_test.cpp)
anyverbs_add_test_program(gpu-api-tests api_test.cpp)
target_link_libraries(gpu-api-tests PRIVATE anyverbs::anyverbs)

if(NOT ANYVERBS_SANITIZE)
    anyverbs_add_test(gpu-memory gpu-tests OPTIONS --nic mlx5)
    anyverbs_add_test(gpu-api gpu-api-tests OPTIONS --nic efa)
    set_tests_properties(gpu-memory gpu-api PROPERTIES SKIP_RETURN_CODE 77)
endif()
if(NOT ANYVERBS_NVCC)
    return()
endif()

# It plays gdrcopy too.
add_library(cuda-stand-in SHARED stand_in.cpp)
set_target_properties(cuda-stand-in PROPERTIES SUFFIX "" OUTPUT_NAME cuda.so.1 LIBRARY_OUTPUT_DIRECTORY ${ANYVERBS_STAND_INS})
target_include_directories(cuda-stand-in SYSTEM PRIVATE ${ANYVERBS_CUDA_INCLUDE})
# The LeakSanitizer of GCC 12 crashes on dynamic thread-local storage that happens to start 16 bytes into a page.
target_compile_options(cuda-stand-in PRIVATE -O0 -g1 -ftls-model=initial-exec)
file(MAKE_DIRECTORY ${ANYVERBS_STAND_INS})
foreach(name libcuda.so libgdrapi.so.2)
    file(CREATE_LINK libcuda.so.1 ${ANYVERBS_STAND_INS}/${name} SYMBOLIC)
endforeach()

anyverbs_add_test(stand-in.copied gpu-tests OPTIONS --nic generic ARGS --gtest_brief=1)
anyverbs_add_test(stand-in.mapped gpu-tests OPTIONS --nic mlx5 --link ethernet ARGS --gtest_brief=1)
anyverbs_add_test(stand-in.inspected gpu-tests OPTIONS --nic mlx5 --check --chaos ARGS --gtest_brief=1 --gtest_filter=GpuMemory*)
anyverbs_add_test(stand-in.hosts gpu-tests OPTIONS --host 1 ARGS --gtest_brief=1 --gtest_filter=*ByPointer:*HeldUp*:*Blocked*)
set_tests_properties(stand-in.hosts PROPERTIES ENVIRONMENT "TEST_HOSTS=host1 127.100.0.2 host0 127.100.0.1")
anyverbs_add_test(stand-in.srd gpu-api-tests OPTIONS --nic efa --reorder)
anyverbs_add_test(stand-in.dc gpu-api-tests OPTIONS --nic mlx5)
anyverbs_use_stand_in(stand-in.copied stand-in.mapped stand-in.inspected stand-in.hosts stand-in.srd stand-in.dc)
set_property(TEST stand-in.mapped APPEND PROPERTY ENVIRONMENT STAND_IN_MAPS=1)
