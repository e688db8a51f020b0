#include "nic/inspect/capture/medium.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "nic/inspect/capture.hpp"
#include "nic/inspect/capture/frames.hpp"
#include "nic/protocol/causes.hpp"

namespace anyverbs::nic::roce {
namespace {

// Two hosts may write to one file. So a process marks its sockets there, and nobody records what comes from a marked
// one.
class RecordedMedium final : public Medium, private Medium::Client {
public:
    RecordedMedium(std::unique_ptr<Medium> inner, capture::File& file) : inner_(std::move(inner)), file_(file) {}

    void send(std::span<const Burst> bursts) noexcept override {
        for (const Burst& burst : bursts) {
            const Addresses& addresses = burst.addresses;
            if (const std::uint64_t socket = name_of(addresses.local, burst.source_port); !marked_.contains(socket)) {
                file_.mark(socket);
                remember(socket);
            }
            record(burst, {addresses.local, addresses.remote, burst.source_port, 0, addresses.traffic_class,
                           addresses.hop_limit});
        }
        inner_->send(bursts);
    }

    void serve(Medium::Client& client) override {
        client_ = &client;
        inner_->serve(*this);
    }
    [[nodiscard]] std::uint64_t now() const noexcept override { return inner_->now(); }
    void set_alarm(std::uint64_t time) noexcept override { inner_->set_alarm(time); }
    [[nodiscard]] std::uint16_t source_port(const Addresses& addresses) const noexcept override {
        return inner_->source_port(addresses);
    }
    [[nodiscard]] std::uint32_t most_in_burst() const noexcept override { return inner_->most_in_burst(); }
    [[nodiscard]] std::uint64_t room() const noexcept override { return inner_->room(); }
    [[nodiscard]] std::uint64_t lag_ns(const Addresses& addresses, std::uint32_t qpn) noexcept override {
        return inner_->lag_ns(addresses, qpn);
    }
    [[nodiscard]] int last_send_error() const noexcept override { return inner_->last_send_error(); }
    bool receive() noexcept override { return inner_->receive(); }
    void wake_on_arrival(bool wanted) noexcept override { inner_->wake_on_arrival(wanted); }
    void knock(const ibv_gid& host) noexcept override { inner_->knock(host); }
    void join(const ibv_gid& group) override { inner_->join(group); }
    void leave(const ibv_gid& group) noexcept override { inner_->leave(group); }
    std::unique_ptr<Mailbox> open_mailbox(std::string_view name) override { return inner_->open_mailbox(name); }
    bool forward(std::string_view name, const Addresses& addresses,
                 std::span<const std::byte> bytes) noexcept override {
        return inner_->forward(name, addresses, bytes);
    }

private:
    static std::uint64_t name_of(const ibv_gid& host, std::uint16_t port) noexcept {
        return std::uint64_t{digest_of(host)} << 16 | port;
    }

    void on_burst(const Burst& burst) noexcept override {
        if (const std::uint64_t socket = name_of(burst.addresses.remote, burst.source_port);
            !marked_.contains(socket)) {
            if (file_.is_marked(socket)) {
                remember(socket);  // Its last packets may outlive its mark.
            } else {
                record(burst, {burst.addresses.remote, burst.addresses.local, burst.source_port});
            }
        }
        client_->on_burst(burst);
    }
    // The process that read it has recorded it.
    void on_forwarded(const Addresses& addresses, std::span<const std::byte> bytes) noexcept override {
        client_->on_forwarded(addresses, bytes);
    }
    void on_alarm() noexcept override { client_->on_alarm(); }
    void on_port_closed(const ibv_gid& host) override { client_->on_port_closed(host); }

    void remember(std::uint64_t socket) noexcept {
        try {
            marked_.insert(socket);
        } catch (const std::bad_alloc&) {  // The file will be asked again.
        }
    }

    void record(const Burst& burst, capture::Heading heading) noexcept {
        if (file_.has_stopped()) return;
        capture::Frames frames(file_);
        std::span<const std::byte> rest = burst.bytes;
        do {
            const auto packet = rest.first(std::min<std::size_t>(rest.size(), burst.packet_size));
            frames.add(heading, packet);
            rest = rest.subspan(packet.size());
            ++heading.ipv4_id;
        } while (!rest.empty());
    }

    std::unique_ptr<Medium> inner_;
    capture::File& file_;
    Medium::Client* client_ = nullptr;
    std::unordered_set<std::uint64_t> marked_;
};

}  // namespace

std::unique_ptr<Medium> recorded(std::unique_ptr<Medium> medium, capture::File& file) {
    return std::make_unique<RecordedMedium>(std::move(medium), file);
}

}  // namespace anyverbs::nic::roce
