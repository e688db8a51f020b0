# Run with cmake -P. The code above the verbs ABI must run on real hardware, and the code below must be reachable only
# through that ABI, so neither may include the other's headers.
cmake_minimum_required(VERSION 3.25)

function(forbid_includes folders forbidden)
    foreach(folder IN LISTS folders)
        file(GLOB_RECURSE sources ${SOURCE_DIR}/${folder}/*.cpp ${SOURCE_DIR}/${folder}/*.hpp)
        foreach(source IN LISTS sources)
            file(STRINGS ${source} lines REGEX "^ *# *include *[\"<](\\.\\./)*(src/)?(${forbidden})/")
            if(lines)
                message(SEND_ERROR "${source} reaches across the verbs ABI: ${lines}")
            endif()
        endforeach()
    endforeach()
endfunction()

forbid_includes("include;src/api;src/provider;src/cli;src/bench;examples;python" "nic|abi")
forbid_includes("src/nic;src/abi" "anyverbs|api|provider|cli|bench")
forbid_includes("src/settings;src/locks" "anyverbs|api|provider|cli|bench|nic|abi")
