# Explanations, --check, --chaos, --fault, --pcap and top. Each test chooses its settings in a process of its own.
find_library(SYSTEM_EFA efa REQUIRED)
find_library(SYSTEM_MLX5 mlx5 REQUIRED)
find_library(SYSTEM_RDMACM rdmacm REQUIRED)

anyverbs_add_test_program(inspect-tests
    addresses_test.cpp chaos_test.cpp check_test.cpp counters_test.cpp explain_test.cpp faults_test.cpp held_test.cpp
    landings_test.cpp misuse_test.cpp outages_test.cpp rings_test.cpp ../cm/ids.cpp ../efa/rings.cpp ../efa/station.cpp)
target_link_libraries(inspect-tests PRIVATE anyverbs::anyverbs mlx5-support ${SYSTEM_MLX5} ${SYSTEM_EFA} ${SYSTEM_RDMACM})
anyverbs_add_test(inspect inspect-tests OPTIONS --quiet ARGS --gtest_brief=1 --gtest_filter=-Check*)
anyverbs_add_test(inspect.check inspect-tests OPTIONS --check ARGS --gtest_brief=1 --gtest_filter=Check*)

anyverbs_add_pytest(inspect-command)
include(show.cmake)
