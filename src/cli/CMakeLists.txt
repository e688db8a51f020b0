find_package(CLI11 REQUIRED)

add_executable(anyverbs
    bench.cpp child.cpp collector.cpp descendants.cpp devices.cpp doctor.cpp fabric.cpp fault.cpp hosts.cpp
    idle_options.cpp installation.cpp keeper.cpp labelled_output.cpp main.cpp outputs.cpp probes.cpp run.cpp run_counts.cpp
    sockets.cpp ssh.cpp stand_in.cpp supervisor.cpp text.cpp top.cpp top_json.cpp top_survey.cpp top_tables.cpp
    top_terminal.cpp)
set_target_properties(anyverbs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_compile_definitions(anyverbs PRIVATE
    ANYVERBS_VERSION="${PROJECT_VERSION}" ANYVERBS_LIBRARY_SUBDIR="${ANYVERBS_LIBRARY_SUBDIR}")
target_link_libraries(anyverbs PRIVATE anyverbs-settings anyverbs-fmt CLI11::CLI11 Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(anyverbs anyverbs-libraries)

# Optimising the argument parser takes far longer than it will ever run.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS "-O0;-g1")

if(NOT ANYVERBS_SANITIZE)
    # Loading the shared C++ runtime would take longer than everything else that `anyverbs run` does.
    target_link_options(anyverbs PRIVATE -static-libstdc++ LINKER:--as-needed LINKER:--exclude-libs,ALL)
endif()

configure_file(anyverbs-ssh.sh ${PROJECT_BINARY_DIR}/bin/anyverbs-ssh COPYONLY)

install(TARGETS anyverbs RUNTIME DESTINATION bin)
install(PROGRAMS ${PROJECT_BINARY_DIR}/bin/anyverbs-ssh DESTINATION bin)
