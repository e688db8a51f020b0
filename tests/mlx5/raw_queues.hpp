// What the tests of exported rings share. raw_queues_test.cpp instantiates the two suites.
#pragma once

#include "mlx5/rings.hpp"

namespace anyverbs::test {

using RawPlay = std::function<void(Party&, Rings&)>;

inline Play exported(const RawPlay& play) {
    return [=](Party& party) {
        Rings rings(party);
        play(party, rings);
    };
}

inline Wqe send_of(const Party& party, std::size_t length, std::uint8_t flags = signal_bit) {
    return Wqe(party, MLX5_OPCODE_SEND, flags).pointer(party.memory.piece(0, length));
}

inline Wqe one_sided(const Party& party, std::uint8_t opcode, std::size_t length, std::size_t offset = 0) {
    return Wqe(party, opcode).remote(party.peer.memory + offset).pointer(party.memory.piece(offset, length));
}

class Raw : public testing::TestWithParam<Kind> {
protected:
    static Wishes wishes(const Options& options = {}) {
        return {.kind = GetParam(), .flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE, .options = options};
    }
};

class RawReliable : public Raw {};

}  // namespace anyverbs::test
