target_sources(anyverbs-nic PRIVATE
    call.cpp capture.cpp capture/connections.cpp capture/file.cpp capture/frames.cpp capture/medium.cpp
    capture/segment.cpp chaos.cpp check/callers.cpp check/checker.cpp check/digest.cpp check/fences.cpp
    check/findings.cpp check/handles.cpp check/landings.cpp check/overruns.cpp check/peers.cpp check/printer.cpp
    check/receives.cpp check/regions.cpp check/sends.cpp check/stacks.cpp check/symbols.cpp faults/late_datagram.cpp
    count_reporter.cpp faults/outages.cpp faults/rules.cpp inspector.cpp inspector_checks.cpp inspector_faults.cpp
    port_counters.cpp probes.cpp status.cpp)

# GCC brings libbacktrace as a static library. Without it, a frame of a finding is a module and an offset.
find_library(BACKTRACE_LIBRARY libbacktrace.a HINTS ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES})
find_file(BACKTRACE_HEADER backtrace.h HINTS ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
if(BACKTRACE_LIBRARY AND BACKTRACE_HEADER)
    target_link_libraries(anyverbs-nic PRIVATE ${BACKTRACE_LIBRARY})
    set_source_files_properties(check/symbols.cpp TARGET_DIRECTORY anyverbs-nic PROPERTIES
        COMPILE_DEFINITIONS ANYVERBS_BACKTRACE_HEADER="${BACKTRACE_HEADER}" SKIP_PRECOMPILE_HEADERS ON)
else()
    message(STATUS "No libbacktrace: the stack traces of --check will have no names")
endif()
