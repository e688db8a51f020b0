// ConnectX's doorbell registers: those of one exported queue, or a UAR page that many queues share.
#pragma once

#include <infiniband/mlx5dv.h>

#include <array>
#include <cstdint>
#include <optional>

#include "nic/base/intrusive_list.hpp"
#include "nic/objects/context.hpp"
#include "nic/transport/doorbells.hpp"

namespace anyverbs::nic::mlx5 {

inline constexpr std::uint32_t register_half = 256;  // Programs alternate between the two.

// A queue that a register serves.
class Rung : public ListLink<Rung> {
public:
    // The last store. A shared register may have had others before it, for any of its queues.
    struct Store {
        std::uint32_t named;
        std::optional<std::uint16_t> wqe_index;  // If it is known to be the start of a WQE.
    };

    // False if the store is for another queue.
    virtual bool on_doorbell(Store store) noexcept = 0;
    // For one queue of a register, when the store is for none.
    virtual void on_stray_doorbell(std::uint32_t /*named*/) const noexcept {}

protected:
    ~Rung() = default;
};

// All of it needs all workers.
class DoorbellRegister {
public:
    enum class Purpose : std::uint8_t { sending, arming };

    DoorbellRegister(Doorbells& all, const Registers& memory, std::uint32_t offset, Purpose purpose);

    void add(Rung& queue) noexcept { queues_.push_back(queue); }

private:
    void tell_all(Rung::Store store) noexcept;

    IntrusiveList<Rung> queues_;
    std::array<std::optional<Doorbell>, 2> halves_;
};

// That of an exported queue.
struct OwnRegister {
    OwnRegister(Doorbells& all, Rung& queue, DoorbellRegister::Purpose purpose);

    Registers memory;
    DoorbellRegister doorbell;
};

class Uar final : public Exposed<mlx5dv_devx_uar, Uar>, public Object {
public:
    explicit Uar(Context& context) : Object(context, ObjectKind::access_region) {}

    // With all workers.
    void add(Rung& queue, DoorbellRegister::Purpose purpose);

    // As on hardware, its queues go on working after the program has freed it.
    std::atomic<bool> is_freed{false};

private:
    void attach() override;
    void detach() noexcept override;

    std::uint32_t number_ = 0;
    std::optional<Registers> page_;
    std::array<std::optional<DoorbellRegister>, 2> registers_;  // By purpose. Each is watched once it has had a queue.
};

}  // namespace anyverbs::nic::mlx5
