// What a send queue reads of an address handle.
#pragma once

#include <cstdint>

#include "nic/base/exposed.hpp"
#include "nic/protocol/address.hpp"

namespace anyverbs::nic {

class AddressVector : public Exposed<ibv_ah, AddressVector> {
public:
    AddressVector(std::uint32_t pdn, const Path& path) noexcept : pdn_(pdn), path_(path) {}

    [[nodiscard]] const Path& path() const noexcept { return path_; }
    [[nodiscard]] std::uint32_t pdn() const noexcept { return pdn_; }

private:
    std::uint32_t pdn_;
    Path path_;
};

}  // namespace anyverbs::nic
