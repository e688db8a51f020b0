// A datagram or a frame that has completed, and waits for another to overtake it. Needs the control lock.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "nic/ethernet/headers.hpp"
#include "nic/protocol/work.hpp"
#include "nic/transport/link.hpp"

namespace anyverbs::nic {

class Inspector;

class LateDatagram final : public Sender {
public:
    explicit LateDatagram(Inspector& inspector) noexcept : inspector_(inspector) {}
    virtual ~LateDatagram() = default;

    [[nodiscard]] bool is_kept() const noexcept { return is_kept_; }
    static bool can_keep(const Work& work, const Request& request) noexcept;
    // False if its memory has gone.
    bool keep(const Work& work, const Transfer& transfer) noexcept;
    void forget() noexcept {
        is_kept_ = false;
        unlink();
    }

    // Sends it, if there is one.
    void run() noexcept override;
    bool find_memory(const Cookie& /*cookie*/, std::uint32_t offset, std::uint32_t length,
                     IoVector& iov) noexcept override {
        iov.add(&bytes_[offset], length);
        return true;
    }

private:
    Inspector& inspector_;
    bool is_kept_ = false;
    Work work_{};
    Request request_{};
    std::array<std::byte, std::max(grh_length + longest_datagram, ethernet::longest_frame)> bytes_{};
};

}  // namespace anyverbs::nic
