# The core library: the software NIC and its C entry points. Folders add to it with target_sources.

add_library(anyverbs-nic SHARED)
set_target_properties(anyverbs-nic PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${ANYVERBS_LIBRARY_DIR}
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/core.map)
target_link_libraries(anyverbs-nic PRIVATE anyverbs-settings fmt::fmt-header-only Threads::Threads)

# nodelete: the NIC thread may still be running when a program calls dlclose.
target_link_options(anyverbs-nic PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/core.map LINKER:-z,nodelete LINKER:-Bsymbolic LINKER:--as-needed)

# Sanitizers intercept parts of the C++ runtime, so they need the shared one.
if(NOT ANYVERBS_SANITIZE)
    # A private C++ runtime cannot clash with the program's. The unwinder stays shared, because pthread_cancel unwinds
    # through our frames with the system's.
    target_link_options(anyverbs-nic PRIVATE -static-libstdc++ -shared-libgcc LINKER:-z,defs LINKER:--gc-sections)
    set_target_properties(anyverbs-nic PROPERTIES
        INTERPROCEDURAL_OPTIMIZATION_RELEASE ON
        INTERPROCEDURAL_OPTIMIZATION_RELWITHDEBINFO ON)
endif()

add_custom_target(check-layers
    COMMAND ${CMAKE_COMMAND} -DSOURCE_DIR=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_LIST_DIR}/CheckLayers.cmake)
add_dependencies(anyverbs-nic check-layers)

install(TARGETS anyverbs-nic LIBRARY DESTINATION ${ANYVERBS_LIBRARY_SUBDIR})
