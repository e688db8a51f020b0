# Kernels for tests, examples and benchmarks. The libraries need no toolkit. Calling nvcc directly spares every build
# folder the seconds that enable_language(CUDA) takes.
find_program(ANYVERBS_NVCC nvcc HINTS /usr/local/cuda/bin DOC "Set it to OFF to build without CUDA")
if(ANYVERBS_NVCC)
    file(REAL_PATH ${ANYVERBS_NVCC} nvcc)
    cmake_path(GET nvcc PARENT_PATH toolkit)
    find_path(ANYVERBS_CUDA_INCLUDE cuda.h HINTS ${toolkit}/../include REQUIRED)
endif()

# anyverbs_add_cuda(<target> <output> <source> [ALL] [OPTIONS <nvcc option>...])
#
# Compiles and links one source, with the C++ API. Its PTX runs on any later GPU.
function(anyverbs_add_cuda target output source)
    cmake_parse_arguments(PARSE_ARGV 3 cuda "" "" OPTIONS)
    set(folder $<TARGET_FILE_DIR:anyverbs-api>)
    add_custom_command(OUTPUT ${output} DEPENDS ${source} anyverbs-api DEPFILE ${output}.d VERBATIM
        COMMAND ${ANYVERBS_NVCC} -std=c++20 -arch=sm_75 -Werror all-warnings -I${PROJECT_SOURCE_DIR}/include
                ${cuda_OPTIONS} -MD -MF ${output}.d -o ${output} -x cu ${source}
                -L${folder} -lanyverbs -Xlinker -rpath,${folder})
    add_custom_target(${target} ${cuda_UNPARSED_ARGUMENTS} DEPENDS ${output})
endfunction()

# anyverbs_use_stand_in(<test>...): they find the stand-in for the CUDA driver, if there is a toolkit to build it with.
set(ANYVERBS_STAND_INS ${PROJECT_BINARY_DIR}/tests/gpu/stand-ins)
function(anyverbs_use_stand_in)
    if(ANYVERBS_NVCC)
        set_property(TEST ${ARGN} APPEND PROPERTY ENVIRONMENT LD_LIBRARY_PATH=${ANYVERBS_STAND_INS} TEST_STAND_IN=1)
    endif()
endfunction()
