#include "settings/count_record.hpp"

#include <algorithm>
#include <bit>
#include <functional>

namespace anyverbs::settings {
namespace {

template <class Record, class Operation>
Record& combine(Record& left, const Record& right, Operation operation) noexcept {
    using Words = std::array<std::uint64_t, sizeof(Record) / sizeof(std::uint64_t)>;
    auto words = std::bit_cast<Words>(left);
    std::ranges::transform(words, std::bit_cast<Words>(right), words.begin(), operation);
    return left = std::bit_cast<Record>(words);
}

template <class Record>
void add(Record& sum, const Record& part) noexcept {
    combine(sum, part, std::plus());
}

}  // namespace

Counts& Counts::operator+=(const Counts& other) noexcept { return combine(*this, other, std::plus()); }
Counts& Counts::operator-=(const Counts& other) noexcept { return combine(*this, other, std::minus()); }

Flow Counts::requests() const noexcept {
    Flow sum = local;
    for (const PortCounts& port : ports) {
        add(sum, port.pushed);
        add(sum, port.fetched);
    }
    return sum;
}

Flow Counts::receives() const noexcept {
    Flow sum{};
    for (const PortCounts& port : ports) add(sum, port.received);
    return sum;
}

Flow Counts::served() const noexcept {
    Flow sum{};
    for (const PortCounts& port : ports) {
        add(sum, port.served.written);
        add(sum, port.served.read);
    }
    return sum;
}

// A worker that has the number of one that has ended goes on in its place.
Served& Visitors::place_for(std::uint32_t worker, unsigned port) noexcept {
    const std::uint32_t owner = worker * max_nics + port + 1;
    std::uint32_t used = used_;
    for (Place& place : std::span(places_).first(std::min(used, capacity))) {
        if (place.owner == owner) return place.served;
    }
    while (used < capacity && !used_.compare_exchange_weak(used, used + 1)) {
    }
    if (used >= capacity) return shared_[port];
    places_[used].owner = owner;
    return places_[used].served;
}

void Visitors::add_to(Counts& sum) const noexcept {
    for (unsigned port = 0; port < max_nics; ++port) add(sum.ports[port].served, shared_[port]);
    for (const Place& place : std::span(places_).first(std::min(used_.load(), capacity))) {
        if (const std::uint32_t owner = place.owner; owner != 0)
            add(sum.ports[(owner - 1) % max_nics].served, place.served);
    }
}

Counts sum_of(std::span<const WorkerCounts> workers, const Visitors* visitors) noexcept {
    Counts sum{};
    for (const Counts& worker : workers) sum += worker;
    if (visitors != nullptr) visitors->add_to(sum);
    return sum;
}

}  // namespace anyverbs::settings
