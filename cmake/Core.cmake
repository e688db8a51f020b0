# The core library: the software NIC and its C entry points. Folders add to it with target_sources.

add_library(anyverbs-nic SHARED)
set_target_properties(anyverbs-nic PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${ANYVERBS_LIBRARY_DIR}
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/core.map)
target_link_libraries(anyverbs-nic PRIVATE anyverbs-settings anyverbs-fmt Threads::Threads ${CMAKE_DL_LIBS})

# For its carry-less-multiply CRC-32. The static library, where there is one, keeps the core free of dependencies.
find_library(DEFLATE_LIBRARY NAMES libdeflate.a deflate REQUIRED)
target_link_libraries(anyverbs-nic PRIVATE ${DEFLATE_LIBRARY})
anyverbs_precompile(anyverbs-nic <fmt/core.h>)
# It would load neighbouring fields together just after they were stored apart, which stalls the small-message paths.
target_compile_options(anyverbs-nic PRIVATE -fno-tree-slp-vectorize)

# nodelete: the NIC thread may still be running when a program calls dlclose.
target_link_options(anyverbs-nic PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/core.map LINKER:-z,nodelete LINKER:-Bsymbolic LINKER:--as-needed)

# Sanitizers intercept parts of the C++ runtime, so they need the shared one.
if(NOT ANYVERBS_SANITIZE)
    # A private C++ runtime cannot clash with the program's. The unwinder stays shared, because pthread_cancel unwinds
    # through our frames with the system's.
    target_link_options(anyverbs-nic PRIVATE -static-libstdc++ -shared-libgcc LINKER:-z,defs LINKER:--gc-sections)
    # -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF makes rebuilding after a small edit much quicker.
    if(NOT DEFINED CMAKE_INTERPROCEDURAL_OPTIMIZATION)
        set_target_properties(anyverbs-nic PROPERTIES
            INTERPROCEDURAL_OPTIMIZATION_RELEASE ON
            INTERPROCEDURAL_OPTIMIZATION_RELWITHDEBINFO ON)
    endif()
endif()

add_custom_target(check-layers
    COMMAND ${CMAKE_COMMAND} -DSOURCE_DIR=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_LIST_DIR}/CheckLayers.cmake)
add_dependencies(anyverbs-nic check-layers)

install(TARGETS anyverbs-nic LIBRARY DESTINATION ${ANYVERBS_LIBRARY_SUBDIR})
