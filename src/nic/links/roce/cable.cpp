#include "nic/links/roce/cable.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace anyverbs::nic::roce {
namespace {

using Record = Cable::Record;

// While there are chunks to spare, short bursts use only the front of each, so that a quiet cable touches few pages.
constexpr std::uint32_t front_of_chunk = 8192;

}  // namespace

bool CableWriter::write(const Burst& burst, std::uint64_t latency_ns) noexcept {
    const auto size = static_cast<std::uint32_t>(sizeof(Record) + round_up(burst.bytes.size(), cache_line));
    const std::uint32_t used = offset_ % Cable::chunk_size;
    const bool fits = used + size + sizeof(Record) <= Cable::chunk_size;
    if ((!fits || (used >= front_of_chunk && spent_.size() < 4)) && !move_on() && !fits) return false;

    Record& record = cable_.at(offset_);
    offset_ += size;
    record = {burst.addresses,
              now_ns() + latency_ns,
              static_cast<std::uint32_t>(burst.bytes.size()),
              offset_,
              static_cast<std::uint16_t>(burst.packet_size),
              burst.source_port,
              latency_ns != 0};
    std::swap(record.addresses.local, record.addresses.remote);
    std::memcpy(&record + 1, burst.bytes.data(), burst.bytes.size());
    cable_.written.store(++count_, std::memory_order_release);  // Pairs with the acquire in peek().
    return true;
}

bool CableWriter::move_on() noexcept {
    // Pairs with the release in settle().
    const auto settled = static_cast<std::uint32_t>(cable_.settled.load(std::memory_order_acquire) >> 32);
    for (; !spent_.empty() && static_cast<std::int32_t>(settled - spent_.front().end) >= 0; spent_.pop())
        free_[free_count_++] = static_cast<std::uint8_t>(spent_.front().chunk);
    if ((free_count_ == 0 && fresh_ == Cable::chunks) || !spent_.push({offset_ / Cable::chunk_size, count_ + 1}))
        return false;
    Record& signpost = cable_.at(offset_);
    signpost.length = 0;
    signpost.next = offset_ = (free_count_ != 0 ? free_[--free_count_] : fresh_++) * Cable::chunk_size;
    ++count_;
    return true;
}

bool CableWriter::must_wake() noexcept {
    // Pairs with the reader's fence: either it sees the burst, or we see its wish.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return cable_.wants_waking.load(std::memory_order_relaxed) && cable_.wants_waking.exchange(false);
}

std::uint64_t CableWriter::lag_ns() noexcept {
    const Cable::Mark settled = cable_.settled;
    if (settled >> 32 == count_) return 0;
    const Record& first = cable_.at(static_cast<std::uint32_t>(settled));
    const std::uint64_t now = now_ns();
    return now - std::min(now, (first.length != 0 ? first : cable_.at(first.next)).due_ns);
}

const Record* CableReader::peek() noexcept {
    // Pairs with the release in write(). A signpost is published with the burst that follows it.
    if (cable_.written.load(std::memory_order_acquire) == count_) return nullptr;
    if (cable_.at(offset_).length == 0) pass();
    return &cable_.at(offset_);
}

void CableReader::pass() noexcept {
    offset_ = cable_.at(offset_).next;
    ++count_;
}

void CableReader::settle() noexcept {
    // Pairs with the acquire in move_on().
    if (std::exchange(settled_, count_) != count_)
        cable_.settled.store(Cable::Mark{count_} << 32 | offset_, std::memory_order_release);
}

bool CableReader::ask_to_be_woken() noexcept {
    if (cable_.wants_waking.load(std::memory_order_relaxed)) return false;
    cable_.wants_waking.store(true, std::memory_order_relaxed);
    return true;
}

}  // namespace anyverbs::nic::roce
