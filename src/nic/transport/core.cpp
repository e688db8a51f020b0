#include "nic/transport/core.hpp"

#include <utility>

#include "nic/base/threads.hpp"

namespace anyverbs::nic {

Core::Core(Host& its_host, settings::Settings chosen)
    : host(its_host), settings(std::move(chosen)), keys(*this, !settings.net.empty()) {}

void Core::set_hooks(Hooks& hooks) noexcept {
    hooks_ = control.hooks = &hooks;
    workers.for_each([&](Worker& worker) { worker.hooks = &hooks; });
    workers.join_all();
}

void Core::publish(const KeyRecord& record) noexcept {
    if (!is_started()) return;
    KeyRecord& shared = fabric->directory().keys[slot_of(record.key)];
    if (record.opaque) {
        shared.opaque = true;
    } else {
        shared.open(record);
    }
}

Revoked Core::unpublish(const KeyRecord& record) const noexcept {
    if (is_started()) {
        KeyRecord& shared = fabric->directory().keys[slot_of(record.key)];
        shared.opaque = record.opaque;
        shared.close();
    }
    return {.key = record.key,
            .address = record.address,
            .length = record.kind == KeyKind::region || record.kind == KeyKind::window ? record.length : 0};
}

void Core::withdraw(const KeyRecord& record) noexcept {
    const Revoked revoked = unpublish(record);
    workers.for_each([&](Worker& worker) { worker.revoke(revoked); });
}

void Core::await_revocation(const Revoked& revoked) const noexcept {
    workers.for_each([&](Worker& worker) {
        wait_for([&] {
            const Guard guard(worker);
            return worker.try_revoke(revoked);
        });
    });
}

void Core::wait_until(const std::function<bool()>& done) {
    const std::uint64_t deadline = now_ns() + 2'000'000'000;
    for (; now_ns() < deadline; sleep_ns(200'000)) {
        const Exclusive all(*this);
        if (done()) return;
    }
}

void Core::meet_multicast_peers() {
    wait_until([this] {
        host.start();
        return fabric->meet_multicast_peers();
    });
}

void Core::hear_doorbells() noexcept {
    if (!doorbells.any_rung()) return;
    const Exclusive all(*this);
    workers.first().catch_up();
}

std::uint32_t Core::next_serial() noexcept {
    const std::uint32_t serial = ++serial_;
    return serial != 0 ? serial : ++serial_;
}

}  // namespace anyverbs::nic
