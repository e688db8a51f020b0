// The destination of a datagram.
#pragma once

#include <infiniband/verbs.h>

#include <memory>

#include "nic/objects/domains.hpp"
#include "nic/objects/object.hpp"
#include "nic/objects/profile.hpp"
#include "nic/protocol/device.hpp"
#include "nic/queues/address_vector.hpp"

namespace anyverbs::nic {

class AddressHandle : public Object, public AddressVector {
public:
    AddressHandle(ProtectionDomain& domain, const ibv_ah_attr& address);

    static AddressHandle& from(const ibv_ah* address) noexcept {
        return static_cast<AddressHandle&>(AddressVector::from(address));
    }

    std::unique_ptr<VendorPart> vendor_part;

private:
    void prepare_to_attach() override;
    void attach() override;
    void detach() noexcept override;
    void count_in_domain(int change);

    Use<ProtectionDomain> owner_;
};

// Without any lock. On RoCE, Linux looks for the next hop before it accepts an address, and refuses if there is none.
// Gives the hop limit that it then puts in place of the program's.
std::uint8_t reach(Core& core, const Device& device, const Path& path);

// The address that answers a received datagram.
ibv_ah_attr reply_address(const Device& device, std::uint8_t port, const ibv_wc& completion, const ibv_grh& header);

}  // namespace anyverbs::nic
