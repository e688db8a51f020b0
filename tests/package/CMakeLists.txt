# A sanitized core cannot be preloaded into other people's programs.
if(NOT ANYVERBS_SANITIZE)
    anyverbs_add_pytest(package)
endif()
