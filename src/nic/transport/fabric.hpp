// The other processes of this host, as far as they are more than the end of a route.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "nic/protocol/directory.hpp"

namespace anyverbs::nic {

class Worker;

struct ForeignRecord {
    std::shared_ptr<ResponderRecord> record;  // Null if the owner is gone...
    bool pending;                             // ...or has not answered yet.
};

class Fabric {
public:
    virtual ~Fabric() = default;

    // These two need the lock of any worker. The key is as the process of that queue pair shows it.
    virtual ForeignRecord foreign_record(std::uint32_t qpn) noexcept = 0;
    virtual std::optional<KeyRecord> foreign_key(std::uint32_t qpn, std::uint32_t key) noexcept = 0;

    // The rest need all workers.
    [[nodiscard]] virtual Directory& directory() noexcept = 0;
    // Takes one more node for this process. Refuses if there is none.
    virtual std::uint32_t claim_node() = 0;
    // Prepares the worker's route to a queue pair. Refuses if this process lacks the means to try.
    virtual void meet(Worker& from, std::uint32_t qpn) = 0;
    // Introduces this process to all others that use multicast. False until they have all answered.
    virtual bool meet_multicast_peers() = 0;
    // The share's serial number will not be used again.
    virtual void forget_share(std::uint32_t serial) noexcept = 0;
};

}  // namespace anyverbs::nic
