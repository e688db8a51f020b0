#include "nic/inspect/check/regions.hpp"

#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "nic/engine.hpp"
#include "nic/inspect/call.hpp"
#include "nic/inspect/check/checker.hpp"

namespace anyverbs::nic::check {
namespace {

constexpr std::size_t most_losses_in_region = 64;

}  // namespace

bool Loss::touches(const ibv_sge& entry) const noexcept {
    if (entry.lkey != key || entry.length == 0) return false;
    const std::uint64_t start = engine().keys.record(key).translate(entry.addr);
    return is_deregistration || (start < address + length && address < start + entry.length);
}

void Regions::on_registered(const KeyRecord& record, bool is_shared) {
    if (record.kind != KeyKind::region) return;
    // An on-demand region follows its mapping, and may span all addresses.
    const std::uint64_t length = record.paged ? 0 : record.length;
    regions_[{record.address, record.key}] = {record.key, length, now_ns(), checker_.stacks.here(), is_shared};
    longest_ = std::max(longest_, length);
    if (length != 0) count_registered(record.address, length, 1);
}

void Regions::on_deregistering(const KeyRecord& record) {
    catch_up();
    stale_.erase(record.key);
    const auto gone = regions_.extract({record.address, record.key});
    if (!gone) return;
    if (gone.mapped().length != 0) count_registered(record.address, record.length, -1);
    const char* call = Call::outermost_name() == "ibv_rereg_mr" ? "ibv_rereg_mr" : "ibv_dereg_mr";
    const Loss loss{record.key, record.address, record.length, call, checker_.stacks.here(), gone.mapped().registered,
                    true};
    checker_.sends.on_loss(loss);
    checker_.receives.on_loss(loss);
}

void Regions::take_news() noexcept {
    for (; oldest_unmapping() != nullptr; drop_unmapping()) despite_memory([this] { lose(*oldest_unmapping()); });
}

void Regions::lose(const Unmapping& news) {
    const std::uint64_t end = news.address + news.length;
    for (auto entry = regions_.lower_bound({news.address - std::min(news.address, longest_), 0});
         entry != regions_.end() && entry->first.first < end; ++entry) {
        const Region& region = entry->second;
        if (region.length == 0 || entry->first.first + region.length <= news.address ||
            region.since_ns > news.before_ns || (region.is_shared && std::string_view(news.call) == "madvise"))
            continue;
        const Loss loss{region.key,        news.address, news.length, news.call, checker_.stacks.keep(news.stack),
                        region.registered, false};
        std::vector<Loss>& losses = stale_[region.key];
        // Whatever has since been mapped in the hole was never the region's.
        const std::uint64_t first = std::max(news.address, entry->first.first);
        const std::uint64_t last = std::min(end, entry->first.first + region.length) - 1;
        if (std::ranges::any_of(
                losses, [&](const Loss& old) { return old.address <= first && last - old.address < old.length; }))
            continue;
        // Peers must now ask, so that we see what they touch.
        if (losses.empty() && engine().link) engine().link->withdraw(engine().keys.record(region.key));
        if (losses.size() < most_losses_in_region) losses.push_back(loss);
        checker_.sends.on_loss(loss);
        checker_.receives.on_loss(loss);
    }
}

void Regions::vet_stale(const ibv_sge& entry, const char* user, const Stack* posted) noexcept {
    const auto found = stale_.find(entry.lkey);
    if (found == stale_.end()) return;
    const auto loss =
        std::ranges::find_if(found->second, [&](const Loss& candidate) { return candidate.touches(entry); });
    if (loss == found->second.end()) return;
    checker_.findings.add(
        Severity::error, FindingKind::stale_region,
        {{"posted", posted}, loss->place(), {"registered", loss->registered}},
        "{} uses {} bytes at {:#x} under key {:#x}, but {} has taken that memory away since it was registered. "
        "Hardware would use the old pages, whatever is mapped there now. Deregister before freeing, and register "
        "the new memory",
        user, entry.length, entry.addr, entry.lkey, loss->call);
}

void Regions::listen(Reactor& reactor) {
    if (!bell_) bell_ = Descriptor::checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event descriptor");
    watch_.emplace(reactor, bell_.get(), [this] {
        std::uint64_t count = 0;
        syscall(SYS_read, bell_.get(), &count, sizeof count);
        catch_up();
    });
    announce_unmappings_on(bell_.get());
}

void Regions::stop_listening() noexcept {
    announce_unmappings_on(-1);
    watch_.reset();
}

void Regions::leave_parent() noexcept {
    bell_ = {};
    drop_all_unmappings();
}

}  // namespace anyverbs::nic::check
