# Each source makes two programs: NAME with its bug, and NAME-fixed without. They link the system's libibverbs.

find_library(SYSTEM_IBVERBS ibverbs REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_custom_target(bugs)
foreach(source ${sources})
    cmake_path(GET source STEM name)
    foreach(program ${name} ${name}-fixed)
        add_executable(bug-${program} ${source})
        target_link_libraries(bug-${program} PRIVATE ${SYSTEM_IBVERBS})
        target_compile_options(bug-${program} PRIVATE -O0 -g)
        set_target_properties(bug-${program} PROPERTIES OUTPUT_NAME ${program} INTERPROCEDURAL_OPTIMIZATION OFF)
        add_dependencies(bugs bug-${program})
    endforeach()
    target_compile_definitions(bug-${name}-fixed PRIVATE FIXED)
endforeach()

# Several race or misuse memory on purpose, which a sanitizer would stop first.
if(ANYVERBS_SANITIZE)
    set_property(DIRECTORY PROPERTY EXCLUDE_FROM_ALL ON)
endif()
