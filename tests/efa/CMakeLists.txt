# The EFA profile, through libefa's ABI. Every test opens the device in a child, which may change the settings first.
find_library(SYSTEM_EFA efa REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
anyverbs_add_test_program(efa-tests ${sources})
target_link_libraries(efa-tests PRIVATE ${SYSTEM_EFA} ${SYSTEM_MLX5})

anyverbs_add_test(efa efa-tests OPTIONS --nic efa ARGS --gtest_brief=1)
anyverbs_add_test(efa.reorder efa-tests OPTIONS --nic efa --reorder --direct-copy off ARGS --gtest_brief=1)
