// Registered memory that goes while it is in use. Hardware keeps the old pages pinned, and goes on using those, where
// we would use whatever is mapped there next.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "nic/base/reactor.hpp"
#include "nic/inspect/check/findings.hpp"
#include "nic/inspect/check/unmappings.hpp"
#include "nic/memory/key_record.hpp"

namespace anyverbs::nic::check {

class Checker;

// A part of a region that has been taken from under its users.
struct Loss {
    std::uint32_t key;
    std::uint64_t address;
    std::uint64_t length;
    const char* call;
    const Stack* stack;
    const Stack* registered;
    bool is_deregistration;

    [[nodiscard]] bool touches(const ibv_sge& entry) const noexcept;
    [[nodiscard]] Place place() const noexcept { return {is_deregistration ? "deregistered" : "unmapped", stack}; }
};

class Regions {
public:
    explicit Regions(Checker& checker) noexcept : checker_(checker) {}

    // `is_shared`: dropping its pages from the mapping does not change them.
    void on_registered(const KeyRecord& record, bool is_shared);
    // While the key still works.
    void on_deregistering(const KeyRecord& record);

    // Takes in the news of unmapped memory.
    void catch_up() noexcept {
        if (rarely(oldest_unmapping() != nullptr)) take_news();
    }
    void listen(Reactor& reactor);
    void stop_listening() noexcept;
    void leave_parent() noexcept;

    // `user` says what the entry belongs to. With a key of a peer's request in place of the lkey, it serves for those.
    void vet(const ibv_sge& entry, const char* user, const Stack* posted) noexcept {
        if (rarely(!stale_.empty())) vet_stale(entry, user, posted);
    }

private:
    struct Region {
        std::uint32_t key;
        std::uint64_t length;
        std::uint64_t since_ns;
        const Stack* registered;
        bool is_shared;
    };

    void take_news() noexcept;
    void lose(const Unmapping& news);
    void vet_stale(const ibv_sge& entry, const char* user, const Stack* posted) noexcept;

    Checker& checker_;
    std::map<std::pair<std::uint64_t, std::uint32_t>, Region> regions_;  // By address and key.
    std::uint64_t longest_ = 0;
    std::unordered_map<std::uint32_t, std::vector<Loss>> stale_;
    Descriptor bell_;
    std::optional<Watch> watch_;
};

}  // namespace anyverbs::nic::check
