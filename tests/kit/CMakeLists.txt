if(NOT ANYVERBS_SANITIZE)
    anyverbs_add_pytest(kit)
endif()
