find_package(CLI11 REQUIRED)

add_executable(anyverbs
    bench.cpp child.cpp collector.cpp command_line.cpp completion.cpp descendants.cpp devices.cpp doctor.cpp fabric.cpp
    fault.cpp hosts.cpp idle_options.cpp installation.cpp keeper.cpp labelled_output.cpp main.cpp manual.cpp outputs.cpp
    probes.cpp run.cpp run_counts.cpp sockets.cpp ssh.cpp stand_in.cpp supervisor.cpp text.cpp top.cpp top_json.cpp
    top_survey.cpp top_tables.cpp top_terminal.cpp)
set_target_properties(anyverbs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_compile_definitions(anyverbs PRIVATE
    ANYVERBS_VERSION="${PROJECT_VERSION}" ANYVERBS_LIBRARY_SUBDIR="${ANYVERBS_LIBRARY_SUBDIR}")
target_link_libraries(anyverbs PRIVATE anyverbs-settings anyverbs-fmt CLI11::CLI11 Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(anyverbs anyverbs-libraries)

# Optimising the argument parser takes far longer than it will ever run.
set_source_files_properties(command_line.cpp completion.cpp main.cpp manual.cpp PROPERTIES COMPILE_OPTIONS "-O0;-g1")

if(NOT ANYVERBS_SANITIZE)
    # Loading the shared C++ runtime would take longer than everything else that `anyverbs run` does.
    target_link_options(anyverbs PRIVATE -static-libstdc++ LINKER:--as-needed LINKER:--exclude-libs,ALL)
endif()

configure_file(anyverbs-ssh.sh ${PROJECT_BINARY_DIR}/bin/anyverbs-ssh COPYONLY)

install(TARGETS anyverbs RUNTIME DESTINATION bin)
install(PROGRAMS ${PROJECT_BINARY_DIR}/bin/anyverbs-ssh DESTINATION bin)

# The command writes its own manual pages and completion. A sanitized one cannot start on every kernel.
if(ANYVERBS_SANITIZE OR SKBUILD)
    return()
elseif(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
    message(STATUS "No manual pages or shell completion: set CMAKE_CROSSCOMPILING_EMULATOR to build them")
    return()
endif()

set(share ${PROJECT_BINARY_DIR}/share)
add_custom_command(TARGET anyverbs POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E rm -rf ${share}/man/man1
    COMMAND ${CMAKE_COMMAND} -E make_directory ${share}/man/man1 ${share}/completion
    COMMAND anyverbs write-manual ${share}/man/man1
    COMMAND anyverbs completion bash > ${share}/completion/anyverbs
    COMMAND anyverbs completion zsh > ${share}/completion/_anyverbs
    VERBATIM)
install(DIRECTORY ${share}/man/man1 DESTINATION share/man)
install(FILES ${share}/completion/anyverbs DESTINATION share/bash-completion/completions)

# Under /usr, which is also where CPack stages the .deb, Debian's zsh looks only in vendor-completions.
install(CODE [[
    set(zsh_folder site-functions)
    if(CMAKE_INSTALL_PREFIX MATCHES "/DEB/.*/usr$" OR
       (CMAKE_INSTALL_PREFIX STREQUAL /usr AND EXISTS /etc/debian_version))
        set(zsh_folder vendor-completions)
    endif()
]])
install(FILES ${share}/completion/_anyverbs DESTINATION "share/zsh/\${zsh_folder}")
