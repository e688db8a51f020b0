# The layers, lowest first. cmake/CheckLayers.cmake refuses an include that goes up.
target_sources(anyverbs-nic PRIVATE ../locks/biased_lock.cpp)
foreach(folder base protocol ethernet memory queues transport objects profiles/generic profiles/mlx5 profiles/efa links/shm
               links/roce links/eswitch cm inspect assembly)
    add_subdirectory(${folder})
endforeach()

set_source_files_properties(protocol/device.cpp TARGET_DIRECTORY anyverbs-nic
    PROPERTIES COMPILE_DEFINITIONS ANYVERBS_VERSION="${PROJECT_VERSION}")
# The hooks also run in a thread that is ending, when a sanitizer has already forgotten it.
if(ANYVERBS_SANITIZE)
    set_source_files_properties(base/descriptor.cpp base/libc_hooks.cpp assembly/guest/descriptor_calls.cpp
        assembly/guest/memory_calls.cpp memory/pages.cpp memory/pins.cpp TARGET_DIRECTORY anyverbs-nic
        PROPERTIES COMPILE_OPTIONS -fno-sanitize=thread SKIP_PRECOMPILE_HEADERS ON)
endif()
