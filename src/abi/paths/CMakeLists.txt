# The views of /sys and /dev/infiniband: a static tree beside the libraries, and a preloaded library that leads there.

target_sources(anyverbs-nic PRIVATE locate.cpp)

set(views ${ANYVERBS_LIBRARY_DIR}/views)
add_custom_command(
    OUTPUT views.stamp
    COMMAND ${CMAKE_COMMAND} -DOUTPUT_DIR=${views} -DVERSION=${PROJECT_VERSION}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/views.cmake
    COMMAND ${CMAKE_COMMAND} -E touch views.stamp
    DEPENDS views.cmake)

add_library(anyverbs-paths SHARED interpose.cpp redirect.cpp views.stamp)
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
install(DIRECTORY ${views} DESTINATION ${ANYVERBS_LIBRARY_SUBDIR})
