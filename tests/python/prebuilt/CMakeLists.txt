# Stands in for the top CMakeLists.txt when a test makes a wheel. It compiles nothing, and runs the real install rules
# of a finished build.
cmake_minimum_required(VERSION 3.25)
project(prebuilt NONE)

add_custom_target(anyverbs-python)
install(SCRIPT $ENV{ANYVERBS_BUILD}/cmake_install.cmake COMPONENT python)
