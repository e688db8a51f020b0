# Raw packets, on both profiles that have them. Each process has a host of its own in the last run.
find_library(SYSTEM_MLX5 mlx5 REQUIRED)

add_library(test-frames OBJECT frames.cpp)
target_include_directories(test-frames PUBLIC ${PROJECT_SOURCE_DIR}/tests)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
anyverbs_add_test_program(ethernet-tests ${sources} station.cpp)
target_link_libraries(ethernet-tests PRIVATE test-frames mlx5-support anyverbs::anyverbs ${SYSTEM_MLX5})
foreach(profile generic mlx5)
    anyverbs_add_test(ethernet.${profile} ethernet-tests OPTIONS --nic ${profile} --link ethernet --quiet
                      ARGS --gtest_brief=1)
endforeach()
anyverbs_add_test(ethernet.hosts ethernet-tests OPTIONS --host 1 --link ethernet --quiet
                  ARGS --gtest_brief=1 --gtest_filter=Processes.*)
set_tests_properties(ethernet.hosts PROPERTIES ENVIRONMENT "TEST_HOSTS=host1 127.100.0.2 host0 127.100.0.1")
