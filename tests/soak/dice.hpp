// Random choices that are cheap to seed, so that two processes can make the same ones.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>

namespace anyverbs::soak {

class Dice {
public:
    explicit Dice(std::uint64_t seed, std::uint64_t stream = 0) : state_(seed) { state_ = bits() ^ stream; }

    std::uint64_t bits() {
        std::uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
        mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
        mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
        return mixed ^ mixed >> 31;
    }
    std::uint32_t below(std::uint32_t limit) { return static_cast<std::uint32_t>((bits() >> 32) * limit >> 32); }
    bool one_in(std::uint32_t count) { return below(count) == 0; }
    // From 1 to `most`: half of them evenly, and the rest with every magnitude as likely as another.
    std::uint32_t up_to(std::uint32_t most) {
        return 1 + below(one_in(2) ? most : most >> below(std::bit_width(most)));
    }
    template <class T>
    T among(std::initializer_list<T> choices) {
        return choices.begin()[below(static_cast<std::uint32_t>(choices.size()))];
    }

private:
    std::uint64_t state_;
};

}  // namespace anyverbs::soak
