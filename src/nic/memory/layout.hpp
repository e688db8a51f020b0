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
    // Where that byte is, even if it is protected. Null if that is not known.
    [[nodiscard]] virtual std::byte* locate(std::uint64_t /*offset*/) const noexcept { return nullptr; }
    // Whether its offsets are addresses of one buffer, so that an aligned word is whole.
    [[nodiscard]] virtual bool has_own_addresses() const noexcept { return false; }
    // Whether what has been scattered to it may not have landed, and never will.
    [[nodiscard]] virtual bool is_lost() const noexcept { return false; }

protected:
    ~Layout() = default;
};

}  // namespace anyverbs::nic
