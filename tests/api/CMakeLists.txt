# The C++ API. Suites that are not named Software* also pass on real devices: see docs/testing.md.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
anyverbs_add_test_program(api-tests ${sources})
target_link_libraries(api-tests PRIVATE anyverbs::anyverbs)

# Once with no launcher, where the library loads the NIC itself, and once with the NIC loaded already.
string(SHA1 digest ${PROJECT_BINARY_DIR})
add_test(NAME api COMMAND api-tests)
set_tests_properties(api PROPERTIES TIMEOUT 400 ENVIRONMENT "ANYVERBS_BACKEND=software;ANYVERBS_FABRIC=api-${digest}")

set(on_any_rails --gtest_brief=1 --gtest_filter=Connections.*:Transfers.*:Regions.*:Tensors.*)
anyverbs_add_test(api-efa api-tests OPTIONS --nic efa --reorder ARGS ${on_any_rails})
anyverbs_add_test(api-rails api-tests OPTIONS --nic mlx5,mlx5 --link ethernet --chaos --seed 1 ARGS ${on_any_rails})
set_tests_properties(api-rails PROPERTIES ENVIRONMENT TEST_RAILS=mlx5_1,mlx5_0)

if(NOT ANYVERBS_SANITIZE)
    anyverbs_add_test(api-launched api-tests OPTIONS --link ethernet ARGS --gtest_filter=-Software*)
    anyverbs_add_pytest(api-package)
endif()
