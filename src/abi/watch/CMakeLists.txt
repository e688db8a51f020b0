# Preloaded only under --check, to tell the core of memory that goes.

add_library(anyverbs-watch SHARED interpose.cpp)
set_target_properties(anyverbs-watch PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${ANYVERBS_LIBRARY_DIR}
    INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON
    UNSANITIZED ON)
# It runs inside every program, even before main, so it uses no C++ runtime.
target_compile_options(anyverbs-watch PRIVATE -fno-exceptions -fasynchronous-unwind-tables -fno-builtin)
target_link_options(anyverbs-watch PRIVATE LINKER:--as-needed)
target_link_libraries(anyverbs-watch PRIVATE anyverbs-nic ${CMAKE_DL_LIBS})
add_dependencies(anyverbs-libraries anyverbs-watch)

install(TARGETS anyverbs-watch LIBRARY DESTINATION ${ANYVERBS_LIBRARY_SUBDIR})
