// The channel ends that a poll looks at. Each member keeps its own `place`, so joining and leaving take constant time.
#pragma once

#include <cstdint>
#include <vector>

#include "nic/base/system.hpp"

namespace anyverbs::nic::shm {

inline constexpr std::uint32_t inactive = UINT32_MAX;

template <class T>
class ActiveSet {
public:
    [[nodiscard]] std::size_t size() const noexcept { return size_; }
    // Members may come and go while a caller walks the indexes. One can then be met twice, or missed until next time.
    T& operator[](std::size_t index) const noexcept { return *members_[index]; }

    // So that add() allocates nothing.
    void make_room_for(std::size_t count) {
        if (members_.size() < count) members_.resize(round_up(2 * count, apart / sizeof(void*)));
    }
    void add(T& member) noexcept {
        if (member.place == inactive) members_[member.place = size_++] = &member;
    }
    void remove(T& member) noexcept {
        if (member.place == inactive) return;
        (members_[member.place] = members_[--size_])->place = member.place;
        member.place = inactive;
    }

private:
    std::vector<T*> members_;
    std::uint32_t size_ = 0;
};

}  // namespace anyverbs::nic::shm
