// Memory for the messages of one connection that are not in a slot.
#pragma once

#include <memory>
#include <memory_resource>

#include "api/connection/rails.hpp"

namespace anyverbs::detail {

class Buffer {
public:
    Buffer() = default;
    Buffer(std::pmr::memory_resource* source, std::size_t size)
        : memory_(static_cast<std::byte*>(source->allocate(size)), {source, size}) {}

    [[nodiscard]] MutableBytes bytes() const { return {memory_.get(), memory_ ? memory_.get_deleter().size : 0}; }

private:
    struct GiveBack {
        std::pmr::memory_resource* source;
        std::size_t size;
        void operator()(std::byte* memory) const { source->deallocate(memory, size); }
    };

    std::unique_ptr<std::byte, GiveBack> memory_{nullptr, {nullptr, 0}};
};

// The registered kind, which the peer can reach.
class Buffers {
public:
    explicit Buffers(const Rails& rails) : rails_(rails) {}

    Buffer take(std::size_t size) {
        const Access written = rails_.can_write() ? Access::remote_write : Access::local_write;
        if (!pool_) pool_ = MemoryPool(rails_.domain(), Access::remote_read | written);
        last_use_ = Clock::now();
        return {pool_.raw(), size};
    }
    // Within a buffer. Both have the key for the domain as a whole.
    [[nodiscard]] RemoteBuffer remote(Bytes inside) const { return pool_.remote(inside); }
    [[nodiscard]] std::uint32_t local_key(Bytes inside) const { return pool_.slice(inside.first(1)).key; }

    // New memory costs several times what a copy does, so even a large buffer is kept for a while.
    void trim_if_idle() const {
        if (pool_ && Clock::now() - last_use_ > std::chrono::seconds(30)) trim(pool_);
    }

private:
    const Rails& rails_;
    MemoryPool pool_;
    Clock::time_point last_use_;
};

}  // namespace anyverbs::detail
