# Helpers for tests that use only the verbs ABI. Linking them brings a main(), GoogleTest and the system's libibverbs.
find_library(SYSTEM_IBVERBS ibverbs REQUIRED)

add_library(test-support STATIC deadline.cpp device.cpp differential.cpp endpoint.cpp hosts.cpp main.cpp memory.cpp
                                processes.cpp user.cpp work.cpp)
target_include_directories(test-support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test-support PUBLIC GTest::gtest ${SYSTEM_IBVERBS})
target_compile_options(test-support PRIVATE -O1 -g1)
