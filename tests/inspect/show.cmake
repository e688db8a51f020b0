anyverbs_add_test_program(show-scenes scenes.cpp)
