# The endurance run, on the verbs ABI alone. Unlike the other tests it is optimised, since its model sets its pace.
find_library(SYSTEM_EFA efa REQUIRED)
find_library(SYSTEM_MLX5 mlx5 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(soak ${sources} ../mlx5/party.cpp)
target_link_libraries(soak PRIVATE test-support ${SYSTEM_EFA} ${SYSTEM_MLX5})
target_compile_options(soak PRIVATE -g1 -fno-sanitize=undefined)
anyverbs_precompile(soak <thread> <gtest/gtest.h>)

# It ends at a count and not at a time, so that a slow machine still gets to every type and route.
if(ANYVERBS_SANITIZE)
    anyverbs_add_test(soak soak TIMEOUT 300 ARGS --kills 15)
else()
    anyverbs_add_test(soak soak TIMEOUT 300 ARGS --kills 50)
endif()
set_tests_properties(soak PROPERTIES PROCESSORS 2)
