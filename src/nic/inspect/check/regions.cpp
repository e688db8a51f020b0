#include "nic/inspect/check/regions.hpp"

#include <algorithm>

#include "nic/inspect/call.hpp"
#include "nic/inspect/check/checker.hpp"

namespace anyverbs::nic::check {
namespace {

constexpr std::size_t most_losses_in_region = 64;

}  // namespace

bool Loss::touches(const KeyTable& keys, const ibv_sge& entry) const noexcept {
    if (entry.lkey != key || entry.length == 0) return false;
    const std::uint64_t start = keys.record(key).translate(entry.addr);
    return is_deregistration || (start < address + length && address < start + entry.length);
}

void Regions::on_registered(const KeyRecord& record, bool is_dma_buf) {
    if (is_dma_buf) dma_bufs_.insert(record.key);
    if (record.kind == KeyKind::region) registered_[record.key] = checker_.stacks.here();
}

void Regions::on_deregistering(const KeyRecord& record) {
    catch_up();
    stale_.erase(record.key);
    dma_bufs_.erase(record.key);
    const auto gone = registered_.extract(record.key);
    if (!gone) return;
    const char* call = Call::outermost_name() == "ibv_rereg_mr" ? "ibv_rereg_mr" : "ibv_dereg_mr";
    const Loss loss{record.key, record.address, record.length, call, checker_.stacks.here(), gone.mapped(), true};
    checker_.sends.on_loss(loss);
    checker_.receives.on_loss(loss);
}

void Regions::on_unmapped(const Unmapping& news) noexcept {
    despite_memory([&] { news_.push_back(news); });
}

void Regions::take_news() noexcept {
    for (; !news_.empty(); news_.pop_front()) despite_memory([this] { lose(news_.front()); });
}

void Regions::lose(const Unmapping& news) {
    if (dma_bufs_.contains(news.key)) return;
    const Loss loss{
        news.key, news.address, news.length, news.call, checker_.stacks.keep(news.stack), registered_[news.key], false};
    std::vector<Loss>& losses = stale_[news.key];
    if (losses.size() < most_losses_in_region) losses.push_back(loss);
    checker_.sends.on_loss(loss);
    checker_.receives.on_loss(loss);
}

bool Regions::is_open_to_peers(const ibv_sge& entry) const noexcept {
    const KeyTable& keys = checker_.core.keys;
    const std::uint64_t start = keys.record(entry.lkey).translate(entry.addr);
    const auto opens = [&](const KeyRecord& key) {
        const bool is_open = (key.access & (remote_changes | IBV_ACCESS_MW_BIND)) != 0 || key.share != 0;
        return is_open && start < key.address + key.length && key.address < start + entry.length;
    };
    return opens(keys.record(entry.lkey)) ||
           std::ranges::any_of(registered_, [&](const auto& region) { return opens(keys.record(region.first)); });
}

void Regions::vet_stale(const ibv_sge& entry, const char* user, const Stack* posted) noexcept {
    const auto found = stale_.find(entry.lkey);
    if (found == stale_.end()) return;
    const auto loss = std::ranges::find_if(
        found->second, [&](const Loss& candidate) { return candidate.touches(checker_.core.keys, entry); });
    if (loss == found->second.end()) return;
    checker_.findings.add(
        Severity::error, FindingKind::stale_region,
        {{"posted", posted}, loss->place(), {"registered", loss->registered}},
        "{} uses {} bytes at {:#x} under key {:#x}, but {} has taken that memory away since it was registered. "
        "The NIC uses the old pages, whatever is mapped there now. Deregister before freeing, and register "
        "the new memory",
        user, entry.length, entry.addr, entry.lkey, loss->call);
}

}  // namespace anyverbs::nic::check
