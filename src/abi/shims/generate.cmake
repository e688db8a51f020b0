# Turns LIBRARY.symbols into three files in OUTPUT_DIR:
#   LIBRARY.map          the version nodes of the shim
#   LIBRARY-shim.S       one forwarder for each export
#   LIBRARY-entries.S    the table in the core that the forwarders jump through
#
# In a .symbols file, a word at the left margin opens a version node. Each indented line gives a kind, then symbols.
# A symbol that ends in @ is a non-default version. The kind `core` means that the core defines the function under the
# same name. Every other kind is unsupported: it sets errno to EOPNOTSUPP and returns what upstream does on failure.
#   zero         NULL, false or 0
#   errno        EOPNOTSUPP
#   minus_errno  -EOPNOTSUPP
#   minus_one    -1
#   void         nothing
cmake_minimum_required(VERSION 3.25)

set(table anyverbs_entries_${LIBRARY})
set(shim "#include \"abi/shims/forward.inc\"\n")
set(entries "${shim}begin_entries ${table}\n")
set(map "")
set(index 0)

file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/${LIBRARY}.symbols lines REGEX "^[^#]")
foreach(line IN LISTS lines)
    if(line MATCHES "^[A-Z]")
        set(node ${line})
        string(APPEND map "${node} { local: forwarder_*; };\n")
        continue()
    endif()
    separate_arguments(symbols UNIX_COMMAND "${line}")
    list(POP_FRONT symbols kind)
    foreach(symbol IN LISTS symbols)
        string(REPLACE @ "" name ${symbol})
        if(name STREQUAL symbol)
            set(versioned ${name}@@${node})
        else()
            set(versioned ${name}@${node})
        endif()
        string(APPEND shim "forwarder ${table}, ${index}\n.symver forwarder_${index}, ${versioned}\n")
        if(kind STREQUAL core)
            string(APPEND entries "core_entry ${name}\n")
        else()
            string(APPEND entries "unsupported_entry ${name}, ${kind}\n")
        endif()
        math(EXPR index "${index} + 1")
    endforeach()
endforeach()
string(APPEND entries "end_entries ${table}\n")

file(WRITE ${OUTPUT_DIR}/${LIBRARY}.map "${map}")
file(WRITE ${OUTPUT_DIR}/${LIBRARY}-shim.S "${shim}")
file(WRITE ${OUTPUT_DIR}/${LIBRARY}-entries.S "${entries}")
