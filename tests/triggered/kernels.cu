#include "kernels.hpp"

namespace {

__global__ void run_job(const __grid_constant__ anyverbs::test::Job job) {
    job.run(blockIdx.x * blockDim.x + threadIdx.x);
}

}  // namespace

// Two blocks if it can, so that threads meet both within a warp and across the GPU.
int launch_job(const anyverbs::test::Job* job, unsigned threads, void* stream) {
    const unsigned blocks = threads % 2 == 0 ? 2 : 1;
    run_job<<<blocks, threads / blocks, 0, static_cast<cudaStream_t>(stream)>>>(*job);
    return cudaGetLastError();
}
