// The destination of a datagram.
#pragma once

#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

#include <memory>

#include "nic/device.hpp"
#include "nic/objects/domains.hpp"
#include "nic/objects/object.hpp"

namespace anyverbs::nic {

class AddressHandle : public Exposed<ibv_ah, AddressHandle>, public Object {
public:
    AddressHandle(ProtectionDomain& domain, const ibv_ah_attr& address);

    [[nodiscard]] const Path& path() const noexcept { return path_; }
    [[nodiscard]] std::uint32_t domain() const noexcept { return domain_->number(); }

    // For mlx5dv_init_obj, which gives out a pointer to it.
    std::unique_ptr<mlx5_wqe_av> exported;

private:
    void attach() override;
    void detach() noexcept override;
    void count_in_domain(int change);

    Use<ProtectionDomain> domain_;
    Path path_;
};

// The 40 bytes that come before a datagram with a global route. For RoCE v2 over IPv4 the last 20 are an IPv4 header.
ibv_grh make_grh(const ibv_gid& source, bool over_udp, const Path& path, std::uint32_t payload_length,
                 bool with_immediate) noexcept;

// The address that answers a received datagram.
ibv_ah_attr reply_address(const Device& device, std::uint8_t port, const ibv_wc& completion, const ibv_grh* header);

}  // namespace anyverbs::nic
