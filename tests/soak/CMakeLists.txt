# The endurance run, on the ABI of rdma-core alone. Unlike other tests it is optimised, as its model sets its pace.
find_library(SYSTEM_EFA efa REQUIRED)
find_library(SYSTEM_MLX5 mlx5 REQUIRED)
find_library(SYSTEM_RDMACM rdmacm REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(soak ${sources} ../cm/ids.cpp)
target_link_libraries(soak PRIVATE mlx5-support test-support ${SYSTEM_EFA} ${SYSTEM_MLX5} ${SYSTEM_RDMACM})
target_compile_options(soak PRIVATE -g1 -fno-sanitize=undefined)
anyverbs_precompile(soak <thread> <gtest/gtest.h>)

# It ends at a count and not at a time, so that a slow machine still gets to every type and route.
if(ANYVERBS_SANITIZE)
    anyverbs_add_test(soak soak TIMEOUT 300 ARGS --kills 20)
else()
    anyverbs_add_test(soak soak TIMEOUT 300 ARGS --kills 80)
endif()
set_tests_properties(soak PROPERTIES PROCESSORS 2)
