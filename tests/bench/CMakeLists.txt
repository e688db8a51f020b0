# Some of these tests preload the core into Python's children, where a sanitized core cannot run.
if(NOT ANYVERBS_SANITIZE)
    anyverbs_add_pytest(bench)
endif()
