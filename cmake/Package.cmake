# The Debian package: `cpack --config BUILD/CPackConfig.cmake`. It holds what `cmake --install` does, under /usr.
#
# The replacements for rdma-core's libraries stay in lib/anyverbs, where no loader looks. So the package lives beside
# rdma-core, and must not generate a shlibs file, which would offer them to other packages.
set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_SYSTEM_NAME linux-${CMAKE_SYSTEM_PROCESSOR})  # In the name of an archive, from `cpack -G TGZ`.
set(CPACK_PACKAGE_CONTACT "The anyverbs authors")
set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_LIST_DIR}/PackageStaging.cmake)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
if(NOT CPACK_DEBIAN_PACKAGE_DEPENDS)
    set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
endif()
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "ibverbs-utils, perftest, libibverbs-dev, librdmacm-dev")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "Runs RDMA programs on a software NIC, with no hardware, root, kernel module or
daemon. It also has a C++ API for that NIC and for real devices.")

install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION share/doc/anyverbs RENAME copyright)

include(CPack)
