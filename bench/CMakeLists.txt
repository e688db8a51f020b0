# The programs that `./dev bench` runs beside perftest. They know nothing of the software NIC.
add_executable(machine-limits programs/machine_limits.cpp)
add_executable(delay-line programs/delay_line.cpp)

add_executable(verbs-scale programs/verbs_scale.cpp programs/growth.cpp programs/mesh.cpp programs/pages.cpp
                           programs/resources.cpp programs/threads.cpp)
target_link_libraries(verbs-scale PRIVATE ibverbs rdmacm Threads::Threads)

set_target_properties(delay-line machine-limits verbs-scale
                      PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bench")

add_executable(api-overhead programs/api_overhead.cpp)
target_link_libraries(api-overhead PRIVATE anyverbs::anyverbs)
set_target_properties(api-overhead PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bench")

add_executable(frames programs/frames.cpp)
target_link_libraries(frames PRIVATE anyverbs::anyverbs)
set_target_properties(frames PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bench")

add_executable(mlx5-direct programs/mlx5_direct.cpp)
target_link_libraries(mlx5-direct PRIVATE ibverbs mlx5)
set_target_properties(mlx5-direct PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bench")

add_executable(triggered-bench programs/triggered.cpp)
target_link_libraries(triggered-bench PRIVATE anyverbs::anyverbs)
set_target_properties(triggered-bench PROPERTIES OUTPUT_NAME triggered RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bench")
if(ANYVERBS_NVCC)
    anyverbs_add_cuda(triggered-bench-cuda ${PROJECT_BINARY_DIR}/bench/triggered-cuda
                      ${CMAKE_CURRENT_SOURCE_DIR}/programs/triggered.cpp ALL OPTIONS -O2)
endif()

add_executable(endpoint-overhead programs/endpoint_overhead.cpp)
target_link_libraries(endpoint-overhead PRIVATE anyverbs::anyverbs)
set_target_properties(endpoint-overhead PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bench")

add_executable(gpu-writes programs/gpu_writes.cpp)
target_include_directories(gpu-writes PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(gpu-writes PRIVATE anyverbs::anyverbs ${CMAKE_DL_LIBS})
set_target_properties(gpu-writes PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bench")
