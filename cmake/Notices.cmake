# The licences of the libraries that are compiled into ours, from where their packages put them.
set(notices
    fmt /usr/share/doc/libfmt-dev/copyright
    CLI11 /usr/share/doc/libcli11-dev/copyright
    libdeflate /usr/share/doc/libdeflate-dev/copyright)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    string(REGEX MATCH "^[0-9]+" gcc_major ${CMAKE_CXX_COMPILER_VERSION})
    list(APPEND notices libbacktrace /usr/share/doc/libgcc-${gcc_major}-dev/copyright)
endif()

set(component "")
if(SKBUILD)
    set(component COMPONENT python)
    get_directory_property(nanobind_cmake DIRECTORY python DEFINITION nanobind_ROOT)
    file(GLOB nanobind_licence ${nanobind_cmake}/../../nanobind-*.dist-info/licenses/LICENSE)
    list(APPEND notices nanobind "${nanobind_licence}")
endif()

while(notices)
    list(POP_FRONT notices library notice)
    if(EXISTS "${notice}")
        file(REAL_PATH "${notice}" notice)
        install(FILES "${notice}" DESTINATION share/doc/anyverbs/third-party RENAME ${library} ${component})
    else()
        message(STATUS "The licence of ${library} was not found: add it to any binaries that you pass on")
    endif()
endwhile()
