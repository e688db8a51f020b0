anyverbs_add_test_program(show-scenes count_scenes.cpp scenes.cpp)
target_link_libraries(show-scenes PRIVATE mlx5-support ${SYSTEM_MLX5})
