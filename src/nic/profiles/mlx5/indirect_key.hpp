// A key from mlx5dv_create_mkey or DevX, and the UMR work that gives it, or a memory window, its meaning.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "nic/memory/indirect_layout.hpp"
#include "nic/objects/domains.hpp"
#include "nic/objects/object.hpp"

namespace anyverbs::nic::mlx5 {

struct UmrWqe;

class IndirectKey : public Exposed<mlx5dv_mkey, IndirectKey>, public Object, public KeyOwner {
public:
    IndirectKey(ProtectionDomain& domain, const mlx5dv_mkey_init_attr& wanted);
    // As DevX makes one.
    struct Plan {
        std::uint8_t tag;
        bool is_free;
        bool allows_umr;
        std::uint32_t max_entries;
        std::uint32_t access;
        std::uint64_t start;
        std::uint64_t length;  // The entries hold as much, unless it is free.
        std::vector<IndirectLayout::Entry> entries;
    };
    IndirectKey(ProtectionDomain& domain, const Plan& plan);

    [[nodiscard]] std::uint32_t max_entries() const noexcept { return max_entries_; }

    // These two are work of the queue pair `qpn`, in `domain`. They explain a failure.
    bool configure(const UmrWqe& wqe, std::uint32_t domain, std::uint32_t qpn) noexcept;
    bool invalidate(std::uint32_t key, std::uint32_t domain, std::uint32_t qpn, bool by_peer) noexcept override;

private:
    void attach() override;
    void detach() noexcept override;
    void enable() noexcept;
    // The cause of a failure, or null.
    const char* read_layout(const UmrWqe& wqe) noexcept;

    Use<ProtectionDomain> domain_;
    std::uint32_t max_entries_;
    bool peers_may_invalidate_;
    bool allows_umr_ = true;
    bool starts_free_ = true;
    std::optional<std::uint8_t> first_tag_;
    std::uint32_t key_ = 0;  // With its present tag.
    std::uint32_t access_ = 0;
    std::uint64_t start_ = 0;
    std::uint64_t length_ = 0;
    IndirectLayout layout_;
};

// Carries out a UMR WQE whose length has been checked, on whatever key it names.
bool run_umr(const KeyTable& keys, const std::byte* wqe, std::uint32_t domain, std::uint32_t qpn) noexcept;

}  // namespace anyverbs::nic::mlx5
