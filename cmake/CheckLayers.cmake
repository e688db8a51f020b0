# Run with cmake -P. The code above the verbs ABI must run on real hardware, and the code below must be reachable only
# through that ABI, so neither may include the other's headers. Inside the NIC, and among the public headers, a folder
# includes only lower layers.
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

# A folder of public headers includes only itself and the folders named, and never an entry header above them.
function(allow_public_includes folder lower)
    file(GLOB headers ${SOURCE_DIR}/include/anyverbs/${folder}/*.hpp)
    foreach(header IN LISTS headers)
        file(STRINGS ${header} lines REGEX "^ *# *include *(\"|<anyverbs/)")
        list(FILTER lines EXCLUDE REGEX "[\"<]anyverbs/(${folder}${lower})/[a-z0-9_]+\\.hpp")
        if(lines)
            message(SEND_ERROR "${header} may include only anyverbs/(${folder}${lower})/: ${lines}")
        endif()
    endforeach()
endfunction()

allow_public_includes(base "")
allow_public_includes(kernel "")
allow_public_includes(verbs "|base")
allow_public_includes(vendors "|verbs|base")
allow_public_includes(connection "|vendors|verbs|base")

# The layers of the NIC, lowest first. The folders inside `profiles` and `links` are all on one level, and may not
# include each other.
set(layers base protocol ethernet memory queues transport objects "profiles|links" cm inspect assembly)

# Sets `level` to the position of the layer that a path under src/nic is in, and `unit` to its folder.
function(place_of path)
    string(REGEX MATCH "^(profiles/|links/)?[^/]+/" unit "${path}")
    set(level 0)
    foreach(layer IN LISTS layers)
        if(path MATCHES "^(${layer})/")
            return(PROPAGATE level unit)
        endif()
        math(EXPR level "${level} + 1")
    endforeach()
    message(SEND_ERROR "src/nic/${path} is in no layer. Move it, or add its folder to cmake/CheckLayers.cmake")
    return(PROPAGATE level unit)
endfunction()

file(GLOB_RECURSE sources RELATIVE ${SOURCE_DIR}/src/nic ${SOURCE_DIR}/src/nic/*.cpp ${SOURCE_DIR}/src/nic/*.hpp)
foreach(source IN LISTS sources)
    place_of(${source})
    set(own_level ${level})
    set(own_unit "${unit}")
    file(STRINGS ${SOURCE_DIR}/src/nic/${source} lines REGEX "^ *# *include *[\"<]([^\">]*\\.\\./|nic/|abi/)")
    foreach(line IN LISTS lines)
        if(line MATCHES "\\.\\./" OR NOT line MATCHES "[\"<]nic/([^\">]+)")
            message(SEND_ERROR "src/nic/${source} may include only its own and lower layers, as nic/...: ${line}")
            continue()
        endif()
        place_of(${CMAKE_MATCH_1})
        if((level GREATER_EQUAL own_level AND NOT unit STREQUAL own_unit) OR
           (own_unit MATCHES "^links/" AND unit STREQUAL "objects/"))
            message(SEND_ERROR "src/nic/${source} may include only its own and lower layers: ${line}")
        endif()
    endforeach()
endforeach()
