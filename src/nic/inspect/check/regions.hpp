// Registered memory that goes while it is in use. The region keeps the old pages, which is seldom what was meant.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <deque>
#include <memory_resource>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "nic/base/page_pool.hpp"
#include "nic/inspect/check/findings.hpp"
#include "nic/inspect/check/stacks.hpp"
#include "nic/memory/key_table.hpp"
#include "nic/protocol/key_record.hpp"
#include "nic/protocol/responder_record.hpp"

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

    [[nodiscard]] bool touches(const KeyTable& keys, const ibv_sge& entry) const noexcept;
    [[nodiscard]] Place place() const noexcept { return {is_deregistration ? "deregistered" : "unmapped", stack}; }
};

struct Unmapping {
    std::uint32_t key;
    std::uint64_t address;
    std::uint64_t length;
    const char* call;
    Stack stack;
};

class Regions {
public:
    explicit Regions(Checker& checker) noexcept : checker_(checker) {}

    void on_registered(const KeyRecord& record, bool is_dma_buf);
    // While the key still works.
    void on_deregistering(const KeyRecord& record);

    // It may be called from inside the program's allocator, so it only leaves the news for catch_up().
    void on_unmapped(const Unmapping& news) noexcept;
    void catch_up() noexcept {
        if (rarely(!news_.empty())) take_news();
    }

    // `user` says what the entry belongs to. With a key of a peer's request in place of the lkey, it serves for those.
    void check_sge(const ibv_sge& entry, const char* user, const Stack* posted) noexcept {
        if (rarely(!stale_.empty())) vet_stale(entry, user, posted);
    }

    // Whether a peer may write to that memory, under this key or another.
    [[nodiscard]] bool is_open_to_peers(const ibv_sge& entry) const noexcept;

private:
    void take_news() noexcept;
    void lose(const Unmapping& news);
    void vet_stale(const ibv_sge& entry, const char* user, const Stack* posted) noexcept;

    Checker& checker_;
    std::unordered_map<std::uint32_t, const Stack*> registered_;
    std::unordered_map<std::uint32_t, std::vector<Loss>> stale_;
    std::unordered_set<std::uint32_t> dma_bufs_;  // Those keys do not depend on any mapping of the program.
    PagePool pool_;
    std::pmr::deque<Unmapping> news_{pool_.resource()};
};

}  // namespace anyverbs::nic::check
