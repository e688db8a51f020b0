// Memory that is not one run of plain addresses. Its parts are found while it is copied.
#pragma once

#include <cstddef>
#include <cstdint>

namespace anyverbs::nic {

// A copy explains its own failure, in the name of that queue pair.
class Layout {
public:
    virtual bool gather(std::uint64_t offset, std::byte* to, std::uint32_t length,
                        std::uint32_t for_qpn) const noexcept = 0;
    virtual bool scatter(std::uint64_t offset, const std::byte* from, std::uint32_t length,
                         std::uint32_t for_qpn) const noexcept = 0;

protected:
    ~Layout() = default;
};

}  // namespace anyverbs::nic
