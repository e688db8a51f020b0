// What tests ask of GPU memory.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "gpu/cuda.hpp"
#include "support/memory.hpp"

namespace anyverbs::test {

inline void fill(const cuda::Buffer& buffer, std::size_t offset, std::size_t length, std::uint64_t seed) {
    std::vector<std::uint8_t> bytes(length);
    fill(bytes, seed);
    buffer.put(bytes, offset);
}

inline testing::AssertionResult holds(const cuda::Buffer& buffer, std::size_t offset, std::size_t length,
                                      std::uint64_t seed) {
    std::vector<std::uint8_t> bytes = buffer.get(offset, length);
    return holds(bytes, seed);
}

inline std::uint64_t load_word(const cuda::Buffer& buffer, std::size_t offset) {
    std::vector<std::uint8_t> bytes = buffer.get(offset, sizeof(std::uint64_t));
    return load_word(bytes);
}

// Ends the program as skipped unless a child finds a GPU.
class NeedsGpu : public testing::Environment {
    void SetUp() override {
        if (fork() == 0) {
            try {
                cuda::open_gpu();
            } catch (const std::exception& error) {
                std::fprintf(stderr, "Skipped: %s.\n", error.what());
                _exit(1);
            }
            _exit(0);
        }
        int status = 0;
        if (wait(&status); status != 0) std::exit(77);  // NOLINT(concurrency-mt-unsafe)
    }
};

inline bool is_stand_in() { return std::getenv("TEST_STAND_IN") != nullptr; }  // NOLINT(concurrency-mt-unsafe)

}  // namespace anyverbs::test
