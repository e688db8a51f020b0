# These tests preload the core into shells and Python, where a sanitized core cannot run.
if(ANYVERBS_SANITIZE)
    return()
endif()

find_library(SYSTEM_IBVERBS ibverbs REQUIRED)

# A user's program, built against the system's libibverbs, with and without a sanitizer of its own.
foreach(variant plain asan)
    add_executable(first-device-${variant} first_device.cpp)
    target_link_libraries(first-device-${variant} PRIVATE ${SYSTEM_IBVERBS})
endforeach()
target_compile_options(first-device-asan PRIVATE -fsanitize=address)
target_link_options(first-device-asan PRIVATE -fsanitize=address)

anyverbs_add_pytest(cli)
