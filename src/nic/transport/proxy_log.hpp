// The responder's half of the handshake with a proxy: a peer that serves its own requests while this process is
// stopped.
//
// A proxy sets WorkerRecord::proxy, pauses, and goes ahead only if the worker is not delivering. A worker says that it
// is delivering, and goes ahead only if `proxy` is clear. Otherwise it first replays what the proxy has logged.
#pragma once

#include <cstdint>

#include "nic/transport/worker.hpp"

namespace anyverbs::nic {

// False if replay_proxy_log() must come first. Either way, end_delivery() follows.
[[gnu::always_inline]] inline bool begin_delivery(WorkerRecord& record, std::uint32_t channel) noexcept {
    record.delivering.store(channel, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);  // The proxy's pause stands in for a real fence.
    return !rarely(record.proxy.load(std::memory_order_relaxed) != WorkerRecord::no_proxy);
}

[[gnu::always_inline]] inline void end_delivery(WorkerRecord& record) noexcept {
    record.delivering.store(WorkerRecord::idle, std::memory_order_release);  // Pairs with the acquires of peers.
}

// Whether a proxy can still change anything. One that is itself stopped is cancelled.
bool has_active_proxy(const Worker& worker) noexcept;
// Without a lock. Whether any worker has something to replay.
bool has_proxy_log(const Core& core) noexcept;
// Without a lock. A log may need all workers, which a caller that holds one could not wait for.
void replay_before_control_call(Worker& worker) noexcept;

// False if a proxy is still at work, or if the log needs all workers and they cannot be had. With `insist` it goes
// ahead without them, and leaves keys valid that a peer has asked to invalidate.
[[gnu::cold, gnu::noinline]] bool replay_proxy_log(Worker& worker, bool insist) noexcept;

// While it exists, peers do not wait for a delivery that this worker is in the middle of.
class DeliveryPause {
public:
    explicit DeliveryPause(Worker& worker) noexcept;
    DeliveryPause(const DeliveryPause&) = delete;
    DeliveryPause& operator=(const DeliveryPause&) = delete;
    ~DeliveryPause();

private:
    WorkerRecord& record_;
    std::uint32_t channel_;
};

// While it exists, no proxy acts for the worker, and nothing that one has done is left to replay.
class WithoutProxy {
public:
    explicit WithoutProxy(Worker& worker) noexcept;
    WithoutProxy(const WithoutProxy&) = delete;
    WithoutProxy& operator=(const WithoutProxy&) = delete;
    ~WithoutProxy() {
        if (record_ != nullptr) end_delivery(*record_);
    }

private:
    WorkerRecord* record_ = nullptr;  // Null if the worker was delivering already.
};

}  // namespace anyverbs::nic
