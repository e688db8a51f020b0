#pragma once

#include <cstdint>

namespace anyverbs::test {

// The fields of a DLTensor that matter here.
struct Tensor {
    void* data;
    int ndim;
    struct {
        std::uint8_t code;
        std::uint8_t bits;
        std::uint16_t lanes;
    } dtype;
    const std::int64_t* shape;
    const std::int64_t* strides;
    std::uint64_t byte_offset;
};

}  // namespace anyverbs::test
