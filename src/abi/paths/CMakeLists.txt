# The machine that a program sees. The core describes it, in tree/, and a preloaded library serves it from memory.

target_sources(anyverbs-nic PRIVATE tree/devices.cpp tree/pci.cpp tree/readings.cpp tree/tree.cpp)

add_library(anyverbs-paths SHARED
    files.cpp host.cpp interfaces.cpp interpose.cpp listing.cpp lookup.cpp marks.cpp
    netlink/links.cpp netlink/rdma.cpp netlink/sockets.cpp resolver.cpp)
set_target_properties(anyverbs-paths PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${ANYVERBS_LIBRARY_DIR}
    INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
    UNSANITIZED ON)
# It runs inside every program, even before main, so it uses no C++ runtime.
target_compile_options(anyverbs-paths PRIVATE -fno-exceptions -fasynchronous-unwind-tables)
target_link_options(anyverbs-paths PRIVATE LINKER:--as-needed)
target_link_libraries(anyverbs-paths PRIVATE anyverbs-nic ${CMAKE_DL_LIBS})
add_dependencies(anyverbs-libraries anyverbs-paths)

install(TARGETS anyverbs-paths LIBRARY DESTINATION ${ANYVERBS_LIBRARY_SUBDIR})
