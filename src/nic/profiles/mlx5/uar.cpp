#include "nic/profiles/mlx5/uar.hpp"

#include <endian.h>

namespace anyverbs::nic::mlx5 {
namespace {

constexpr std::uint32_t blue_flame_offset = 0x800;
constexpr std::uint32_t arming_offset = MLX5_CQ_DOORBELL;

}  // namespace

// The second word of a store names the queue: it is that of a WQE's control segment, or a completion queue's number.
DoorbellRegister::DoorbellRegister(Doorbells& all, const Registers& memory, std::uint32_t offset, Purpose purpose) {
    const auto tell_all = [this, shift = purpose == Purpose::sending ? 8 : 0](std::uint32_t word) {
        for (Rung* queue = queues_.first(); queue != nullptr; queue = queues_.after(*queue))
            queue->on_doorbell(be32toh(word) >> shift);
    };
    for (std::uint32_t half = 0; half != (purpose == Purpose::sending ? 2 : 1); ++half)
        halves_[half].emplace(all, memory.word_at(offset + half * register_half + 4), Doorbell::Kind::naming, tell_all);
}

OwnRegister::OwnRegister(Doorbells& all, Rung& queue, DoorbellRegister::Purpose purpose)
    : memory(all, Registers::Size::small),
      doorbell(all, memory, purpose == DoorbellRegister::Purpose::sending ? 0 : arming_offset, purpose) {
    doorbell.add(queue);
}

void Uar::attach() {
    const Exclusive all(core());
    number_ = registry().take_number(*this);
    try {
        std::byte* page = page_.emplace(core().doorbells, Registers::Size::page).data();
        handle = {.reg_addr = page + blue_flame_offset, .base_addr = page, .page_id = number_};
    } catch (const std::exception&) {
        registry().release_number(number_);
        throw;
    }
}

void Uar::detach() noexcept {
    const Exclusive all(core());
    for (auto& doorbell : registers_) doorbell.reset();
    page_.reset();
    registry().release_number(number_);
}

void Uar::add(Rung& queue, DoorbellRegister::Purpose purpose) {
    auto& doorbell = registers_[static_cast<std::size_t>(purpose)];
    if (!doorbell) {
        const bool sends = purpose == DoorbellRegister::Purpose::sending;
        doorbell.emplace(core().doorbells, *page_, sends ? blue_flame_offset : arming_offset, purpose);
    }
    doorbell->add(queue);
}

}  // namespace anyverbs::nic::mlx5
