#include "nic/links/roce/rails.hpp"

#include <algorithm>
#include <utility>

namespace anyverbs::nic::roce {
namespace {

class Rails final : public Medium {
public:
    Rails(std::span<const Device> devices, std::vector<std::unique_ptr<Medium>> media)
        : devices_(devices), media_(std::move(media)) {}

    void serve(Client& client) override {
        for (const auto& medium : media_) medium->serve(client);
    }
    [[nodiscard]] std::uint64_t now() const noexcept override { return media_.front()->now(); }
    void set_alarm(std::uint64_t time) noexcept override { media_.front()->set_alarm(time); }
    [[nodiscard]] std::uint16_t source_port(const Addresses& addresses) const noexcept override {
        return medium_of(addresses).source_port(addresses);
    }
    [[nodiscard]] std::uint32_t most_in_burst() const noexcept override {
        std::uint32_t most = UINT32_MAX;
        for (const auto& medium : media_) most = std::min(most, medium->most_in_burst());
        return most;
    }
    [[nodiscard]] std::uint64_t room() const noexcept override { return media_.front()->room(); }
    void send(std::span<const Burst> bursts) noexcept override {
        for (const Burst& burst : bursts) medium_of(burst.addresses).send({&burst, 1});
    }
    [[nodiscard]] int last_send_error() const noexcept override {
        int error = 0;
        for (const auto& medium : media_) error = std::max(error, medium->last_send_error());
        return error;
    }
    bool receive() noexcept override {
        bool any = false;
        for (const auto& medium : media_) any |= medium->receive();
        return any;
    }
    void wake_on_arrival(bool wanted) noexcept override {
        for (const auto& medium : media_) medium->wake_on_arrival(wanted);
    }
    void knock(const ibv_gid& host) noexcept override {
        for (const auto& medium : media_) medium->knock(host);
    }
    void join(const ibv_gid& group) override {
        for (const auto& medium : media_) medium->join(group);
    }
    void leave(const ibv_gid& group) noexcept override {
        for (const auto& medium : media_) medium->leave(group);
    }
    std::unique_ptr<Mailbox> open_mailbox(std::string_view name) override {
        auto all = std::make_unique<Mailboxes>();
        for (const auto& medium : media_) all->each.push_back(medium->open_mailbox(name));
        return all;
    }
    bool forward(std::string_view name, const Addresses& addresses,
                 std::span<const std::byte> bytes) noexcept override {
        return medium_of(addresses).forward(name, addresses, bytes);
    }

private:
    struct Mailboxes final : Mailbox {
        std::vector<std::unique_ptr<Mailbox>> each;
    };

    [[nodiscard]] Medium& medium_of(const Addresses& addresses) const noexcept {
        std::size_t position = media_.size() - 1;
        while (position != 0 && !devices_[position].answers_to(addresses.local)) --position;
        return *media_[position];
    }

    std::span<const Device> devices_;
    std::vector<std::unique_ptr<Medium>> media_;
};

}  // namespace

std::unique_ptr<Medium> join_rails(std::span<const Device> devices, std::vector<std::unique_ptr<Medium>> media) {
    return std::make_unique<Rails>(devices, std::move(media));
}

}  // namespace anyverbs::nic::roce
