// A key from mlx5dv_create_mkey, and the UMR work that gives it, or a memory window, its meaning.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstddef>
#include <cstdint>

#include "nic/memory/indirect_layout.hpp"
#include "nic/objects/domains.hpp"
#include "nic/objects/object.hpp"

namespace anyverbs::nic::mlx5 {

struct UmrWqe;

class IndirectKey : public Exposed<mlx5dv_mkey, IndirectKey>, public Object, public KeyOwner {
public:
    IndirectKey(ProtectionDomain& domain, const mlx5dv_mkey_init_attr& wanted);

    [[nodiscard]] std::uint32_t max_entries() const noexcept { return max_entries_; }

    // These two are work of the queue pair `qpn`, in `domain`. They explain a failure.
    bool configure(const UmrWqe& wqe, std::uint32_t domain, std::uint32_t qpn) noexcept;
    bool invalidate(std::uint32_t key, std::uint32_t domain, std::uint32_t qpn, bool by_peer) noexcept override;

private:
    void attach() override;
    void detach() noexcept override;
    // The cause of a failure, or null.
    const char* read_layout(const UmrWqe& wqe) noexcept;

    Use<ProtectionDomain> domain_;
    std::uint32_t max_entries_;
    bool peers_may_invalidate_;
    std::uint32_t key_ = 0;  // With its present tag.
    std::uint32_t access_ = 0;
    std::uint64_t start_ = 0;
    std::uint64_t length_ = 0;
    IndirectLayout layout_;
};

// Carries out a UMR WQE whose length has been checked, on whatever key it names.
bool run_umr(const KeyTable& keys, const std::byte* wqe, std::uint32_t domain, std::uint32_t qpn) noexcept;

}  // namespace anyverbs::nic::mlx5
