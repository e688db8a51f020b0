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
    // `named` is the number in the last store. A shared register may have had others before it, for any of its queues.
    virtual void on_doorbell(std::uint32_t named) noexcept = 0;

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
