# The kit's one command. It is static, since it must start on any Linux machine and prepare the way for the rest.
find_package(CLI11 REQUIRED)

add_executable(anyverbs-kit machine.cpp main.cpp plan.cpp process.cpp report.cpp trial.cpp)
target_include_directories(anyverbs-kit PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(anyverbs-kit PRIVATE ANYVERBS_VERSION="${PROJECT_VERSION}")
target_compile_options(anyverbs-kit PRIVATE -O0 -g1)
target_link_libraries(anyverbs-kit PRIVATE anyverbs-fmt CLI11::CLI11 Threads::Threads)
target_link_options(anyverbs-kit PRIVATE -static)
