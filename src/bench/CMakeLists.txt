# `anyverbs bench`. It is an ordinary client of the C++ API, and a program of its own so that the command stays small.
find_package(CLI11 REQUIRED)

add_executable(anyverbs-bench buffers.cpp line.cpp link.cpp main.cpp options.cpp report.cpp session.cpp)
set_target_properties(anyverbs-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${ANYVERBS_LIBRARY_DIR})
# It carries the API and the C++ runtime inside it, so that a wheel needs neither as a library.
target_link_libraries(anyverbs-bench PRIVATE anyverbs-api-objects anyverbs-fmt anyverbs-settings CLI11::CLI11)
if(NOT ANYVERBS_SANITIZE)
    target_link_options(anyverbs-bench PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
endif()
target_compile_options(anyverbs-bench PRIVATE -g1)
add_dependencies(anyverbs anyverbs-bench)

# What runs while the clock does is in the other sources.
set_source_files_properties(line.cpp main.cpp options.cpp report.cpp session.cpp PROPERTIES COMPILE_OPTIONS -O0)

install(TARGETS anyverbs-bench RUNTIME DESTINATION ${ANYVERBS_LIBRARY_SUBDIR})
