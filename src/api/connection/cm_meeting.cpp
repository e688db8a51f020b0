// Meeting through the connection manager. Its queue pair is the only rail, unless either side has named devices. Then
// it carries a hello each way, from which both join rails by hand.
#include "api/connection/meeting.hpp"

namespace anyverbs::detail {
namespace {

// The byte after the greeting says whether its sender wants rails by hand.
cm::Parameters greeting_parameters(bool by_hand) {
    cm::Parameters parameters{.private_data = {protocol::greeting.begin(), protocol::greeting.end()}};
    parameters.private_data.push_back(static_cast<std::byte>(by_hand));
    return parameters;
}

class CmMeeting final : public Meeting {
public:
    // The active side starts from an id that is resolving an address, and the passive side from a request.
    CmMeeting(cm::Id id, const Devices& devices, bool passive)
        : id_(std::move(id)), named_(devices.domain), passive_(passive), by_hand_(named_ != nullptr) {}

    void begin(Rails& rails) override {
        add_source(rails.poller(), id_.descriptor());
        if (named_) rails.use(owner_of<ProtectionDomain>(named_));
        if (!passive_) return;
        by_hand_ |= peer_wants_hand();
        try {
            make_line(rails);
            if (by_hand_) make_rails(rails);
            id_.accept(greeting_parameters(by_hand_), no_wait);
        } catch (const Error&) {
            // A peer that has given up ends this connection, and must not end the listener's loop.
            if (is_still_wanted()) throw;
            has_peer_left_ = true;
            return;
        }
        if (!by_hand_) rails.adopt(std::move(line_));
    }

    bool advance(Rails& rails) override {
        while (step_ < Step::hello && id_.try_finish()) {
            if (has_peer_left_ || has_left_) {
                step_ = Step::abandoned;  // A later event may still say why.
            } else {
                finish_step(rails);
            }
        }
        if (by_hand_ && (step_ == Step::hello || (passive_ && step_ == Step::connection))) exchange_hellos(rails);
        while (const auto event = step_ >= Step::hello ? id_.try_next_event() : std::nullopt) {
            const bool is_removal = event->type == cm::EventType::device_removal;
            has_peer_left_ |= event->type == cm::EventType::disconnected;
            if (is_removal ? is_sure() : !has_left_) event->check();
        }
        return step_ == Step::done && !(passive_ && by_hand_);
    }
    [[nodiscard]] bool is_sure() const override { return !by_hand_ || step_ != Step::done; }
    // It fails if the connection was never made, and has flushed the queue pair even then.
    void leave() noexcept override {
        has_left_ = true;
        if (id_.raw()->qp == nullptr) return;
        before_waiting();
        chosen_table()->rdma_disconnect(id_.raw());
        take_cause();
    }

    [[nodiscard]] bool is_passive() const override { return passive_; }
    [[nodiscard]] rdma_cm_id* raw() override { return id_.raw(); }
    [[nodiscard]] SocketAddress local_address() const override { return id_.local_address(); }
    [[nodiscard]] SocketAddress peer_address() const override { return id_.peer_address(); }

private:
    enum class Step : std::uint8_t { address, route, connection, hello, done, abandoned };

    [[nodiscard]] bool peer_wants_hand() const {
        return id_.last_event().parameters.private_data[protocol::greeting.size()] != std::byte{};
    }
    [[nodiscard]] bool is_still_wanted() const {
        ibv_qp_attr attributes{.qp_state = IBV_QPS_INIT};
        int mask = 0;
        const bool is_wanted = verbs().rdma_init_qp_attr(id_.raw(), &attributes, &mask) == 0;
        take_cause();
        return is_wanted;
    }

    void make_line(Rails& rails) {
        id_.set_ack_timeout(ack_timeout_within(rails.patience()));
        if (!named_) rails.use(id_.domain());
        line_ = std::make_unique<Rail>(id_, rails.poller());
    }

    void make_rails(Rails& rails) { hello_ = rails.make(named_ ? 1 : id_.raw()->port_num); }

    // The step under way has succeeded.
    void finish_step(Rails& rails) {
        if (step_ == Step::address) {
            id_.resolve_route(no_wait);
            step_ = Step::route;
        } else if (step_ == Step::route) {
            make_line(rails);
            id_.connect(greeting_parameters(by_hand_), no_wait);
            step_ = Step::connection;
        } else {
            if (!passive_) take_reply(rails);
            step_ = by_hand_ && !rails.are_joined() ? Step::hello : Step::done;
            hello_deadline_ = Deadline(rails.patience());
        }
    }

    void take_reply(Rails& rails) {
        if (!protocol::is_greeting(id_.last_event().parameters.private_data)) {
            fail("connect", EPROTO, "{} is not a Listener of this version of anyverbs. Use cm::Id to talk to it",
                 to_string(id_.peer_address()));
        }
        by_hand_ |= peer_wants_hand();
        if (!by_hand_) return rails.adopt(std::move(line_));
        make_rails(rails);
        line_->send_control({}, hello_);
    }

    // The passive side joins first, so the active side may send as soon as it has joined.
    void exchange_hellos(Rails& rails) {
        if (has_peer_left_ || has_left_ || rails.are_joined()) return;
        line_->reap([&](const Completion& completion) {
            has_peer_left_ |= !completion.ok();
            if (!completion.ok() || purpose_of(completion) != Purpose::receive || rails.are_joined()) return;
            Rails::Hello theirs{};
            const Bytes packet = line_->received(value_of(completion), completion.length());
            if (packet.size() == protocol::Header::size + theirs.size())
                std::ranges::copy(packet.last(theirs.size()), theirs.begin());
            // Even if we cannot join, so that the peer can tell why.
            struct Answer {
                CmMeeting& meeting;
                ~Answer() {
                    if (meeting.passive_) meeting.line_->send_control({}, meeting.hello_);
                }
            } const answer{*this};
            rails.join(theirs);
            if (step_ == Step::hello) step_ = Step::done;
        });
        // A peer at a breakpoint is slow here too, so it is asked rather than given up.
        if (step_ == Step::hello && hello_deadline_.passed() && line_->in_flight() == 0) {
            line_->stage_probe();
            line_->ring();
            hello_deadline_ = Deadline(rails.patience());
        }
    }

    cm::Id id_;
    std::shared_ptr<DomainNode> named_;
    bool passive_;
    bool by_hand_;
    bool has_left_ = false;
    Step step_ = passive_ ? Step::connection : Step::address;
    std::unique_ptr<Rail> line_;  // On the id's queue pair, until that becomes the rail.
    Rails::Hello hello_{};
    Deadline hello_deadline_{forever};
};

class CmDoor final : public Door {
public:
    CmDoor(std::string_view host, std::uint16_t port, Devices devices) : devices_(std::move(devices)) {
        id_.bind(host, port);
        id_.listen();
    }

    // Any other request is dropped, which rejects it.
    std::unique_ptr<Meeting> next() override {
        while (auto request = id_.try_next_request()) {
            if (protocol::is_greeting(request->last_event().parameters.private_data))
                return std::make_unique<CmMeeting>(std::move(*request), devices_, true);
        }
        return nullptr;
    }
    [[nodiscard]] int descriptor() const override { return id_.descriptor(); }
    [[nodiscard]] rdma_cm_id* raw() override { return id_.raw(); }
    [[nodiscard]] SocketAddress address() const override { return id_.local_address(); }

private:
    Devices devices_;
    cm::Id id_{cm::PortSpace::tcp};
};

}  // namespace

std::unique_ptr<Door> open_cm_door(std::string_view host, std::uint16_t port, const Devices& devices) {
    return std::make_unique<CmDoor>(host, port, devices);
}

std::unique_ptr<Meeting> start_cm_meeting(std::string_view host, std::uint16_t port, const Devices& devices) {
    cm::Id id(cm::PortSpace::tcp);
    id.resolve_address(host, port, no_wait);
    return std::make_unique<CmMeeting>(std::move(id), devices, false);
}

}  // namespace anyverbs::detail
