# The Python package. Its folder has the shape of an installation: the module finds lib/anyverbs beside itself.

if(ANYVERBS_PYTHON)
    set(Python_EXECUTABLE ${ANYVERBS_PYTHON})
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/anyverbs)
set(hot native/gil.cpp native/ledger.cpp native/posting.cpp)
set(cold native/boundary.cpp native/connections.cpp native/devices.cpp native/memory.cpp native/owner.cpp
         native/pin.cpp native/queues.cpp native/work.cpp native/endpoint.cpp native/triggered.cpp native/ids.cpp
         native/batches.cpp native/ethernet.cpp)
nanobind_add_module(anyverbs-python STABLE_ABI NB_DOMAIN anyverbs NB_SUPPRESS_WARNINGS NOMINSIZE PROTECT_STACK
                    ${hot} ${cold})
get_target_property(nanobind_library anyverbs-python LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX ^nanobind)
set_target_properties(anyverbs-python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
target_link_libraries(anyverbs-python PRIVATE anyverbs-api-objects anyverbs-fmt)
target_link_options(anyverbs-python PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)
anyverbs_precompile(anyverbs-python <fmt/core.h> <nanobind/nanobind.h> <memory_resource> <infiniband/verbs.h>)
add_dependencies(anyverbs-python anyverbs)

# Debug information for the templates, or optimising what only sets up, would double the time to build.
target_compile_options(anyverbs-python PRIVATE -g1 -fno-plt)
# It would load neighbouring fields together just after they were stored apart, which stalls posting.
target_compile_options(anyverbs-python PRIVATE -fno-tree-slp-vectorize)
target_compile_options(${nanobind_library} PRIVATE -g1 -fno-plt -w)
set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(${cold} PROPERTIES COMPILE_OPTIONS -O1)

# Some distributions of Python bring a C++ runtime that is older than the compiler's.
if(NOT ANYVERBS_SANITIZE)
    target_link_options(anyverbs-python PRIVATE -static-libstdc++ -shared-libgcc)
endif()

# The component `python` is all that a wheel has besides the sources.
install(TARGETS anyverbs-python LIBRARY DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
install(PROGRAMS $<TARGET_FILE:anyverbs> DESTINATION bin COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY ${ANYVERBS_LIBRARY_DIR}/ DESTINATION ${ANYVERBS_LIBRARY_SUBDIR}
        USE_SOURCE_PERMISSIONS COMPONENT python EXCLUDE_FROM_ALL)

if(NOT SKBUILD)
    # So that PYTHONPATH=build/release/python runs the sources as they are edited.
    file(MAKE_DIRECTORY ${package})
    file(GLOB sources CONFIGURE_DEPENDS anyverbs/*.py anyverbs/*.pyi anyverbs/py.typed)
    foreach(source IN LISTS sources ITEMS ${PROJECT_BINARY_DIR}/bin ${PROJECT_BINARY_DIR}/lib)
        cmake_path(GET source FILENAME name)
        file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
    endforeach()
endif()

if(BUILD_TESTING)
    add_test(NAME python COMMAND ${Python_EXECUTABLE} -m pytest -q -ra -p no:cacheprovider -p anyverbs.pytest_plugin
                                 ${PROJECT_SOURCE_DIR}/tests/python)
    set_tests_properties(python PROPERTIES TIMEOUT 600
        ENVIRONMENT "ANYVERBS_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${CMAKE_CURRENT_BINARY_DIR}")
endif()
