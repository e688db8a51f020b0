# CPack runs this on the staged files.
if(CPACK_GENERATOR STREQUAL DEB)  # Debian keeps its manual pages compressed.
    execute_process(COMMAND find ${CPACK_TEMPORARY_DIRECTORY} -path */share/man/* -type f -exec gzip -9n {} +
                    COMMAND_ERROR_IS_FATAL ANY)
endif()
# Their folders would otherwise have the modes of the builder's umask.
execute_process(COMMAND chmod -R u=rwX,go=rX ${CPACK_TEMPORARY_DIRECTORY} COMMAND_ERROR_IS_FATAL ANY)
