# The libfabric provider. It carries the C++ API inside it, and lies beside the software NIC, where `anyverbs run`
# tells libfabric to look.
find_path(LIBFABRIC_INCLUDE_DIR rdma/providers/fi_prov.h)
if(NOT LIBFABRIC_INCLUDE_DIR)
    message(NOTICE "The libfabric provider is not built: that needs the headers of libfabric 1.17 or later.")
    return()
endif()

add_library(anyverbs-fi MODULE
    ../locks/biased_lock.cpp completions.cpp domain.cpp efa_tables.cpp endpoint.cpp fabric.cpp info.cpp
    transfers.cpp)
anyverbs_precompile(anyverbs-fi <memory_resource> <rdma/fi_endpoint.h> <infiniband/verbs.h>)
set_target_properties(anyverbs-fi PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${ANYVERBS_LIBRARY_DIR}
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(anyverbs-fi SYSTEM PRIVATE ${LIBFABRIC_INCLUDE_DIR})
target_compile_definitions(anyverbs-fi PRIVATE
    ANYVERBS_MAJOR=${PROJECT_VERSION_MAJOR} ANYVERBS_MINOR=${PROJECT_VERSION_MINOR})
target_compile_options(anyverbs-fi PRIVATE -g1)
target_link_libraries(anyverbs-fi PRIVATE anyverbs-api-objects ${CMAKE_DL_LIBS})
# nodelete: libfabric unloads its providers at exit, while other threads may still be inside them.
target_link_options(anyverbs-fi PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete LINKER:--gc-sections)
if(NOT ANYVERBS_SANITIZE)
    # A private C++ runtime cannot clash with the program's.
    target_link_options(anyverbs-fi PRIVATE -static-libstdc++ -shared-libgcc LINKER:-z,defs)
endif()
add_dependencies(anyverbs anyverbs-fi)

install(TARGETS anyverbs-fi LIBRARY DESTINATION ${ANYVERBS_LIBRARY_SUBDIR})
