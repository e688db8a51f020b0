anyverbs_add_test_program(show-scenes count_scenes.cpp scenes.cpp)
