#include "nic/profiles/mlx5/uar.hpp"

#include <endian.h>

namespace anyverbs::nic::mlx5 {
namespace {

constexpr std::uint32_t blue_flame_offset = 0x800;
constexpr std::uint32_t arming_offset = MLX5_CQ_DOORBELL;

// Kernels of GPUs store a producer index and a DS of zero. And a later store may have replaced the first word.
Rung::Store read_send(std::uint32_t* words, std::uint32_t second) noexcept {
    // Pairs with the program's barrier between writing its record and ringing.
    const std::uint32_t first = be32toh(std::atomic_ref(words[0]).load(std::memory_order_acquire));
    const bool is_wqe = (second & 0xff) != 0 && std::atomic_ref(words[1]).load() == 0;
    return {second >> 8, is_wqe ? std::optional(static_cast<std::uint16_t>(first >> 8)) : std::nullopt};
}

}  // namespace

// The second word of a store names the queue: it is that of a WQE's control segment, or a completion queue's number.
DoorbellRegister::DoorbellRegister(Doorbells& all, const Registers& memory, std::uint32_t offset, Purpose purpose) {
    const bool sends = purpose == Purpose::sending;
    for (std::uint32_t half = 0; half != (sends ? 2 : 1); ++half) {
        std::uint32_t* words = memory.word_at(offset + half * register_half);
        halves_[half].emplace(all, words + 1, Doorbell::Kind::naming, [this, sends, words](std::uint32_t word) {
            tell_all(sends ? read_send(words, be32toh(word)) : Rung::Store{be32toh(word)});
        });
    }
}

void DoorbellRegister::tell_all(Rung::Store store) noexcept {
    bool is_taken = queues_.empty();
    for (Rung* queue = queues_.first(); queue != nullptr; queue = queues_.after(*queue))
        is_taken |= queue->on_doorbell(store);
    if (!is_taken) queues_.first()->on_stray_doorbell(store.named);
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
