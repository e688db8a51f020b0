# The C++ API. It links to no verbs library, but loads them at run time (table.hpp).

# A module that carries the API inside it links these objects, and has the software NIC beside it, or there in
# anyverbs/ or lib/anyverbs/. Everything else links anyverbs::anyverbs.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(anyverbs-api-objects OBJECT ${sources})
set_target_properties(anyverbs-api-objects PROPERTIES VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(anyverbs-api-objects PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(anyverbs-api-objects PRIVATE
    ANYVERBS_VERSION="${PROJECT_VERSION}" ANYVERBS_LIBRARY_SUBDIR="${ANYVERBS_LIBRARY_SUBDIR}")
target_compile_options(anyverbs-api-objects PRIVATE -fno-semantic-interposition -g1)
target_link_libraries(anyverbs-api-objects PRIVATE anyverbs-fmt Threads::Threads ${CMAKE_DL_LIBS})
anyverbs_precompile(anyverbs-api-objects <memory_resource> <fmt/core.h> <infiniband/mlx5dv.h>)

set(soname libanyverbs.so.${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
add_library(anyverbs-api SHARED)
add_library(anyverbs::anyverbs ALIAS anyverbs-api)
set_target_properties(anyverbs-api PROPERTIES
    PREFIX "" SUFFIX "" OUTPUT_NAME ${soname} EXPORT_NAME anyverbs
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
    LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(anyverbs-api PRIVATE anyverbs-api-objects)
target_link_options(anyverbs-api PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-Bsymbolic-functions LINKER:-z,defs)
target_compile_features(anyverbs-api PUBLIC cxx_std_20)
target_include_directories(anyverbs-api PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
add_dependencies(anyverbs-api anyverbs-libraries)
# What `-lanyverbs` looks for. An installation holds no symbolic link.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/lib/libanyverbs.so CONTENT "INPUT(${soname})\n")

# The package, for find_package(anyverbs) and pkg-config. It can be moved. It is in lib/ on every distribution, since
# the library finds the software NIC beside itself.
include(CMakePackageConfigHelpers)
write_basic_package_version_file(anyverbs-config-version.cmake COMPATIBILITY SameMinorVersion)
configure_file(anyverbs.pc.in anyverbs.pc @ONLY)
install(TARGETS anyverbs-api EXPORT anyverbs-targets LIBRARY DESTINATION lib COMPONENT cpp)
install(FILES ${PROJECT_BINARY_DIR}/lib/libanyverbs.so DESTINATION lib COMPONENT cpp)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/anyverbs DESTINATION include COMPONENT cpp)
install(EXPORT anyverbs-targets NAMESPACE anyverbs:: DESTINATION lib/cmake/anyverbs COMPONENT cpp)
install(FILES anyverbs-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/anyverbs-config-version.cmake
        DESTINATION lib/cmake/anyverbs COMPONENT cpp)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/anyverbs.pc DESTINATION lib/pkgconfig COMPONENT cpp)
