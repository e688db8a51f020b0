# These tests preload the core into Python, where a sanitized core cannot run.
if(NOT ANYVERBS_SANITIZE)
    anyverbs_add_pytest(abi)
endif()
