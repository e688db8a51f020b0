# A project of its own:  cmake -S examples/cpp -B build-examples -DCMAKE_PREFIX_PATH=WHERE_ANYVERBS_IS
cmake_minimum_required(VERSION 3.16)
project(anyverbs-examples LANGUAGES CXX)

if(NOT TARGET anyverbs::anyverbs)
    find_package(anyverbs 0.1 REQUIRED)
endif()

foreach(example hello read_write dc srd)
    add_executable(${example} ${example}.cpp)
    target_link_libraries(${example} PRIVATE anyverbs::anyverbs)
endforeach()
