// Memory regions and windows, and the memory that the device hands out.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "nic/memory/foreign_memory.hpp"
#include "nic/memory/pins.hpp"
#include "nic/memory/shareable.hpp"
#include "nic/objects/domains.hpp"
#include "nic/objects/object.hpp"
#include "nic/protocol/key_record.hpp"

namespace anyverbs::nic {

class DeviceMemory : public Exposed<ibv_dm, DeviceMemory>, public Object {
public:
    DeviceMemory(Context& context, const ibv_alloc_dm_attr& attributes);

    [[nodiscard]] std::span<std::byte> bytes() const noexcept { return {buffer_.data(), buffer_.size()}; }
    // The address of a part of it, which must exist.
    [[nodiscard]] std::byte* part(std::uint64_t offset, std::uint64_t length, int error) const;
    // The same for a copy, which hardware makes in 32-bit words.
    [[nodiscard]] std::byte* words(std::uint64_t offset, std::uint64_t length) const;

private:
    void attach() override;
    void detach() noexcept override;

    ShareableBuffer buffer_;
};

// From ibv_alloc_buf.
class Buffer : public Object {
public:
    Buffer(ProtectionDomain& domain, std::size_t size);

    [[nodiscard]] std::byte* data() const noexcept { return memory_.data(); }
    void check_holds(const ProtectionDomain& domain, std::uint64_t address, std::uint64_t length) const;

private:
    const ProtectionDomain* domain_;  // Only ever compared.
    ShareableBuffer memory_;
};

struct Registration {
    std::uint64_t address;
    std::uint64_t length;
    std::uint64_t iova;
    std::uint32_t access;
    std::shared_ptr<ForeignMemory> foreign{};  // If there is one, `address` is of that.
};

class MemoryRegion : public Exposed<ibv_mr, MemoryRegion>, public Object, public KeyOwner {
public:
    MemoryRegion(ProtectionDomain& domain, const Registration& wanted, std::optional<std::uint8_t> tag = {});
    MemoryRegion(ProtectionDomain& domain, const DmaBufPart& part, std::uint64_t iova, std::uint32_t access);
    MemoryRegion(ProtectionDomain& domain, DeviceMemory& memory, std::uint64_t offset, std::uint64_t length,
                 std::uint32_t access);
    // The null region.
    explicit MemoryRegion(ProtectionDomain& domain);

    [[nodiscard]] std::uint32_t access() const noexcept { return registration_.access; }
    [[nodiscard]] bool is_null() const noexcept { return key_kind_ == KeyKind::null_region; }

    // Without any lock. A refusal leaves the region as it was.
    void reregister(int changes, ProtectionDomain* domain, std::uint64_t address, std::uint64_t length,
                    std::uint32_t access);
    // Without any lock.
    static void advise(ProtectionDomain& domain, ibv_advise_mr_advice advice, std::uint32_t flags,
                       std::span<const ibv_sge> ranges);

private:
    void attach() override;
    void prepare_to_detach() noexcept override;
    void detach() noexcept override;
    [[nodiscard]] bool is_region() const noexcept override { return true; }
    [[nodiscard]] std::uint64_t bytes_to_lock() const noexcept override;
    [[nodiscard]] std::unique_ptr<Pin> make_pin(const Registration& registration, const PinnedRange& range) const;
    // Finds out what memory it has, and refuses what a card could not pin.
    void examine_memory();
    void set_key(std::uint32_t key) noexcept;
    void enable() noexcept;
    void disable() noexcept;

    Use<ProtectionDomain> domain_;
    Use<DeviceMemory> device_memory_;
    KeyKind key_kind_ = KeyKind::region;
    std::optional<std::uint8_t> tag_;
    Registration registration_;
    PinnedRange range_;
    std::uint64_t shown_address_ = 0;  // In the struct.
    bool is_dma_buf_ = false;
    bool is_imitation_ = false;
    bool was_writable_ = false;  // When it last got its pages.
    std::uint32_t key_ = 0;      // The program may write over those in the struct.
    std::unique_ptr<Pin> pin_;   // Made and destroyed under the control lock.
};

class MemoryWindow : public Exposed<ibv_mw, MemoryWindow>, public Object, public KeyOwner {
public:
    MemoryWindow(ProtectionDomain& domain, ibv_mw_type type);

    // What the library checks in ibv_bind_mw. Returns 0 or an errno, which it explains.
    static int check_plain_bind(const ibv_mw_bind_info& wanted) noexcept;

    bool bind(const WindowBinding& binding, std::uint32_t domain, std::uint32_t qpn) noexcept override;
    bool invalidate(std::uint32_t key, std::uint32_t domain, std::uint32_t qpn, bool by_peer) noexcept override;

private:
    void attach() override;
    void detach() noexcept override;
    void unbind() noexcept;

    Use<ProtectionDomain> domain_;
    Use<MemoryRegion> region_;
    std::uint32_t first_key_ = 0;
};

}  // namespace anyverbs::nic
