// Memory that a DevX program has registered for its rings, doorbell records and keys.
#pragma once

#include <infiniband/mlx5dv.h>

#include <cstdint>

#include "nic/objects/context.hpp"
#include "nic/objects/pinned_memory.hpp"

namespace anyverbs::nic::mlx5 {

class Umem final : public Exposed<mlx5dv_devx_umem, Umem>, public Object {
public:
    Umem(Context& context, const PinnedMemory::Source& source, std::uint32_t access);

    [[nodiscard]] const PinnedMemory& memory() const noexcept { return memory_; }
    [[nodiscard]] bool is_writable() const noexcept { return writable_; }

private:
    void attach() override;
    void detach() noexcept override;
    [[nodiscard]] std::uint64_t bytes_to_lock() const noexcept override;

    bool writable_;
    PinnedMemory memory_;
    std::uint32_t number_ = 0;
};

// A place in one, which has been checked.
struct UmemPlace {
    Use<Umem> umem;
    std::uint64_t offset = 0;
};

}  // namespace anyverbs::nic::mlx5
