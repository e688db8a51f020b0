#include "ledger.hpp"

#include <fmt/core.h>

namespace anyverbs::python {
namespace {

constexpr int place_bits = 22;
constexpr int stamp_bits = 22;
constexpr std::uint32_t max_places = 1U << place_bits;
constexpr std::uint32_t max_ledgers = 1U << (64 - place_bits - stamp_bits);

// Number 0 is never given out, so that no tag is 0.
std::vector<Ledger*> ledgers{nullptr};
std::vector<std::uint32_t> free_numbers;
std::uint32_t next_stamp = 0;

[[noreturn]] void throw_full(const char* what, std::uint32_t limit) {
    throw Error("post", ENOMEM, fmt::format("there are {} {}, which is the limit", limit, what));
}

}  // namespace

int Request::traverse(visitproc visit, void* argument) const {
    for (const Link& need : needs) {
        if (const int stop = need.object.traverse(visit, argument)) return stop;
    }
    return id.traverse(visit, argument);
}

Ledger::Ledger() {
    if (free_numbers.empty()) {
        if (ledgers.size() == max_ledgers) throw_full("queues with work", max_ledgers - 1);
        free_numbers.push_back(ledgers.size());
        ledgers.push_back(nullptr);
    }
    number_ = free_numbers.back();
    free_numbers.pop_back();
    ledgers[number_] = this;
}

Ledger::~Ledger() {
    ledgers[number_] = nullptr;
    free_numbers.push_back(number_);
    for (Entry& entry : entries_) release(std::move(entry));
}

Ledger::Tag Ledger::enter(PyObject* object, const Request& request, Ending ending) {
    for (const Link& need : request.needs) need.holder->require_open();
    if (free_.empty()) [[unlikely]] {
        if (entries_.size() == max_places) throw_full("requests on one queue", max_places);
        free_.push_back(entries_.size());
        entries_.emplace_back();
    }
    const std::uint32_t place = free_.back();
    free_.pop_back();
    const Tag tag = ((Tag{number_} << stamp_bits | next_stamp++ % (1U << stamp_bits)) << place_bits) | place;
    Entry& entry = entries_[place];
    entry.tag = tag;
    entry.earlier =
        ending == Ending::by_itself ? 0 : std::exchange(unsignaled_, ending == Ending::with_later ? tag : 0);
    entry.object = Ref(object);
    entry.request = &request;
    for (const Link& need : request.needs) need.holder->add_user();
    return tag;
}

void Ledger::withdraw(Tag tag) {
    Entry entry = take(tag);
    if (entry.earlier != 0 || unsignaled_ == tag) unsignaled_ = entry.earlier;
    release(std::move(entry));
}

// Each release can run code that posts or closes, so nothing is carried across one but a tag.
Ref Ledger::settle(Tag tag) {
    Ref id;
    for (bool first = true; tag != 0; first = false) {
        Entry entry = take(tag);
        if (first && entry.request != nullptr) id = Ref(entry.request->id.get());
        tag = entry.earlier;
        release(std::move(entry));
    }
    return id;
}

Any Ledger::id_of(Tag tag) {
    const Ledger* ledger = tag != 0 ? holder_of(tag) : nullptr;
    return ledger != nullptr ? ledger->entries_[tag % max_places].request->id.or_none() : Any(nb::none());
}

inline Ledger* Ledger::holder_of(Tag tag) {
    const std::size_t number = tag >> (place_bits + stamp_bits);
    const std::uint32_t place = tag % max_places;
    Ledger* ledger = number < ledgers.size() ? ledgers[number] : nullptr;
    return ledger != nullptr && place < ledger->entries_.size() && ledger->entries_[place].tag == tag ? ledger
                                                                                                      : nullptr;
}

// A call would return the entry through memory, and stall its reader.
[[gnu::always_inline]] inline Ledger::Entry Ledger::take(Tag tag) {
    Ledger* ledger = holder_of(tag);
    if (ledger == nullptr) return {};
    const std::uint32_t place = tag % max_places;
    ledger->free_.push_back(place);
    Entry& entry = ledger->entries_[place];
    return {std::exchange(entry.tag, 0), entry.earlier, std::move(entry.object), std::exchange(entry.request, nullptr)};
}

inline void Ledger::release(Entry entry) {  // NOLINT(performance-unnecessary-value-param): its end drops the request
    if (entry.request == nullptr) return;
    for (const Link& need : entry.request->needs) need.holder->remove_user();
}

std::vector<Ledger::Tag> Ledger::tags() const {
    std::vector<Tag> all;
    for (const Entry& entry : entries_) {
        if (entry.tag != 0) all.push_back(entry.tag);
    }
    return all;
}

// Releasing one may run any code, which may post more.
void Ledger::release_all() {
    std::vector<Entry> dropped;
    dropped.reserve(entries_.size());
    for (const Tag tag : tags()) dropped.push_back(take(tag));
    unsignaled_ = 0;
    for (Entry& entry : dropped) release(std::move(entry));
}

int Ledger::traverse(visitproc visit, void* argument) const {
    for (const Entry& entry : entries_) {
        if (const int stop = entry.object.traverse(visit, argument)) return stop;
    }
    return 0;
}

}  // namespace anyverbs::python
