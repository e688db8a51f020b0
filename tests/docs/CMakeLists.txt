# The pages use the Python module, and preload the core into other people's programs, which a sanitized one cannot be.
if(TARGET anyverbs-python AND NOT ANYVERBS_SANITIZE)
    add_test(NAME docs COMMAND ${ANYVERBS_PYTHON} -m pytest -q -ra -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(docs PROPERTIES TIMEOUT 600
        ENVIRONMENT "ANYVERBS_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_BINARY_DIR}/python")
endif()
