# `anyverbs bench`. It is an ordinary client of the C++ API, and a program of its own so that the command stays small.
find_package(CLI11 REQUIRED)

add_executable(anyverbs-bench buffers.cpp line.cpp link.cpp main.cpp options.cpp report.cpp session.cpp)
set_target_properties(anyverbs-bench PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${ANYVERBS_LIBRARY_DIR}
    INSTALL_RPATH $ORIGIN/.. BUILD_WITH_INSTALL_RPATH ON)
target_link_libraries(anyverbs-bench PRIVATE anyverbs::anyverbs anyverbs-fmt anyverbs-settings CLI11::CLI11)
target_compile_options(anyverbs-bench PRIVATE -g1)
add_dependencies(anyverbs anyverbs-bench)

# What runs while the clock does is in the other sources.
set_source_files_properties(line.cpp main.cpp options.cpp report.cpp session.cpp PROPERTIES COMPILE_OPTIONS -O0)

install(TARGETS anyverbs-bench RUNTIME DESTINATION ${ANYVERBS_LIBRARY_SUBDIR})
