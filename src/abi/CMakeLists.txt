# The replacements for rdma-core's four libraries. Each is a shim of versioned forwarders into the core.

add_custom_target(anyverbs-libraries)

function(add_shim_object target file source)
    add_library(${target} SHARED ${source})
    set_target_properties(${target} PROPERTIES
        PREFIX "" SUFFIX "" OUTPUT_NAME ${file}
        LIBRARY_OUTPUT_DIRECTORY ${ANYVERBS_LIBRARY_DIR}
        INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON
        LINKER_LANGUAGE CXX UNSANITIZED ON)
    target_link_options(${target} PRIVATE -nostdlib LINKER:--no-as-needed)
    add_dependencies(anyverbs-libraries ${target})
    install(TARGETS ${target} LIBRARY DESTINATION ${ANYVERBS_LIBRARY_SUBDIR})
endfunction()

foreach(library ibverbs rdmacm mlx5 efa)
    set(generated ${CMAKE_CURRENT_BINARY_DIR}/${library})
    add_custom_command(
        OUTPUT ${generated}.map ${generated}-shim.S ${generated}-entries.S
        COMMAND ${CMAKE_COMMAND} -DLIBRARY=${library} -DOUTPUT_DIR=${CMAKE_CURRENT_BINARY_DIR}
                -P ${CMAKE_CURRENT_SOURCE_DIR}/shims/generate.cmake
        DEPENDS shims/generate.cmake shims/${library}.symbols)
    list(APPEND entry_tables ${generated}-entries.S)

    add_shim_object(shim-${library} lib${library}.so.1 ${generated}-shim.S)
    target_link_libraries(shim-${library} PRIVATE anyverbs-nic)
    target_link_options(shim-${library} PRIVATE LINKER:--version-script=${generated}.map)

    # dlopen("libibverbs.so") finds an object of that soname among those loaded before it searches any folder.
    add_shim_object(alias-${library} lib${library}-alias.so shims/alias.S)
    set_target_properties(alias-${library} PROPERTIES NO_SONAME ON)
    target_link_options(alias-${library} PRIVATE LINKER:-soname,lib${library}.so)
    target_link_libraries(alias-${library} PRIVATE shim-${library})

    # What `-libverbs` looks for. A linker script, because a Python wheel cannot hold a symbolic link.
    set(script ${ANYVERBS_LIBRARY_DIR}/lib${library}.so)
    if(IS_SYMLINK ${script})
        file(REMOVE ${script})
    endif()
    file(CONFIGURE OUTPUT ${script} CONTENT "INPUT(lib${library}.so.1)\n")
    install(FILES ${script} DESTINATION ${ANYVERBS_LIBRARY_SUBDIR})
endforeach()

add_library(anyverbs-entries OBJECT ${entry_tables})
target_link_libraries(anyverbs-nic PRIVATE anyverbs-entries)
target_sources(anyverbs-nic PRIVATE shims/unsupported.cpp)

add_subdirectory(efa)
add_subdirectory(mlx5)
add_subdirectory(paths)
