# Gives the target anyverbs::anyverbs. Programs need rdma-core's headers, but link to none of its libraries.
find_path(ANYVERBS_RDMA_INCLUDE_DIR infiniband/verbs.h)
if(NOT ANYVERBS_RDMA_INCLUDE_DIR)
    set(anyverbs_FOUND FALSE)
    set(anyverbs_NOT_FOUND_MESSAGE "anyverbs needs infiniband/verbs.h. Install libibverbs-dev or rdma-core-devel.")
elseif(NOT TARGET anyverbs::anyverbs)
    include(${CMAKE_CURRENT_LIST_DIR}/anyverbs-targets.cmake)
    target_include_directories(anyverbs::anyverbs INTERFACE ${ANYVERBS_RDMA_INCLUDE_DIR})
endif()
