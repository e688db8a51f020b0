# Fuzz targets. Each is a libFuzzer program in the `fuzz` preset, and a quick seeded test in the others.
find_library(SYSTEM_MLX5 mlx5 REQUIRED)

set(fuzzing OFF)
if(ANYVERBS_SANITIZE MATCHES fuzzer-no-link)
    set(fuzzing ON)
endif()

function(add_fuzz_target name)
    if(fuzzing)
        add_executable(fuzz-${name} fuzzer.cpp ${ARGN})
        target_include_directories(fuzz-${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
        target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
    else()
        anyverbs_add_test_program(fuzz-${name} replay_test.cpp ${ARGN})
        anyverbs_add_test(fuzz.${name} fuzz-${name} ARGS --gtest_brief=1)
    endif()
endfunction()

add_fuzz_target(fault-rule fault_rule_target.cpp)
target_link_libraries(fuzz-fault-rule PRIVATE anyverbs-settings)

add_fuzz_target(frame frame_target.cpp)
target_link_libraries(fuzz-frame PRIVATE test-frames)
anyverbs_embed_core(fuzz-frame)

add_fuzz_target(wqe wqe_target.cpp)
add_fuzz_target(devx devx_target.cpp)
foreach(target fuzz-wqe fuzz-devx)
    target_link_libraries(${target} PRIVATE mlx5-support)
    if(fuzzing)
        anyverbs_embed_core(${target})  # For its coverage.
        target_link_libraries(${target} PRIVATE test-support)
    else()
        target_link_libraries(${target} PRIVATE ${SYSTEM_MLX5})
    endif()
endforeach()

add_library(fuzzer-entry OBJECT EXCLUDE_FROM_ALL fuzzer.cpp)  # For the linter.
target_include_directories(fuzzer-entry PRIVATE ${PROJECT_SOURCE_DIR}/tests)
