# The mlx5 profile, through libmlx5's ABI.
find_library(SYSTEM_MLX5 mlx5 REQUIRED)

add_library(mlx5-support OBJECT devx.cpp party.cpp rings.cpp)
target_link_libraries(mlx5-support PRIVATE test-support)
target_compile_options(mlx5-support PRIVATE -O1 -g1)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
anyverbs_add_test_program(mlx5-tests ${sources} ../cm/ids.cpp)
target_link_libraries(mlx5-tests PRIVATE mlx5-support ${SYSTEM_MLX5} ${SYSTEM_RDMACM})

# The tests that wrap 16-bit counters take most of the time, so only the plain build's first run has them all.
if(ANYVERBS_SANITIZE)
    anyverbs_add_test(mlx5 mlx5-tests OPTIONS --nic mlx5
                      ARGS --gtest_brief=1 --gtest_filter=-*CounterWraps*:*IndexesWrap*/RC:*IndexesWrap*/U?)
else()
    anyverbs_add_test(mlx5 mlx5-tests OPTIONS --nic mlx5 ARGS --gtest_brief=1)
    anyverbs_add_test(mlx5.ethernet mlx5-tests OPTIONS --nic mlx5 --link ethernet --direct-copy off
                      ARGS --gtest_brief=1 --gtest_filter=-*Wrap*)
endif()
