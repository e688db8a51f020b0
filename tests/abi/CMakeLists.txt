# test_exports.py compiles this against the newest headers. The target only tells the linter how.
add_library(newer-layout OBJECT EXCLUDE_FROM_ALL newer_layout.cpp)

# These tests preload the core into Python, where a sanitized core cannot run.
if(NOT ANYVERBS_SANITIZE)
    anyverbs_add_pytest(abi)
endif()
