// A connection manager id: the part of an rdma_cm_id that Linux keeps in the kernel. It never touches a queue pair.
// Everything here needs the control lock.
#pragma once

#include <rdma/rdma_cma.h>

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "nic/base/intrusive_list.hpp"
#include "nic/base/reactor.hpp"
#include "nic/base/timers.hpp"
#include "nic/cm/event_channel.hpp"
#include "nic/cm/message.hpp"
#include "nic/cm/route.hpp"
#include "nic/cm/transport.hpp"

namespace anyverbs::nic::cm {

class Manager;

struct Membership {
    Address group;
    ibv_gid gid;
    std::uint16_t lid;
    bool receives;
    EventCount unacknowledged;  // Of its own event.
};

class Id : public ListLink<Id> {
public:
    // Only the IB port space lets `qp_type` choose; the others imply a type.
    Id(Manager& manager, rdma_port_space space, ibv_qp_type qp_type);
    ~Id();

    // id.cpp: life, events and options.
    void move_to(EventChannel& channel);
    // Before close(). Drops the control lock for a bounded time, while the program's event thread fetches our events.
    void let_events_be_fetched() noexcept;
    // Ends whatever the id takes part in and withdraws its events. Later calls are refused.
    void close() noexcept;
    void after_fork_child() noexcept;
    // Ends whatever the id takes part in, and tells the program. Later calls are refused.
    void lose_device();
    void post_notice(int type, int status, std::uint64_t argument);
    std::unique_ptr<Event> release_first_event() noexcept;
    void set_type_of_service(std::uint8_t value) noexcept { type_of_service_ = value; }
    void set_reuse_address(bool value);
    void set_ipv6_only(bool value);
    void set_ack_timeout(std::uint8_t value);

    // addressing.cpp: binding, resolution and multicast.
    void bind(const Address& address);
    void unbind() noexcept;
    void listen();
    void check_listening() const { require(state_ == State::listening, "call rdma_listen first"); }
    void resolve_address(const std::optional<Address>& source, Address destination);
    void resolve_route();
    void set_path(const ibv_path_record& record);
    void join(const Address& group, bool receives, void* context);
    Membership leave(const Address& group);
    [[nodiscard]] bool listens_for(const Service& service) const noexcept;

    // connection.cpp: the state machine. Read depths in `parameters` are final: 0xff has no meaning here.
    void connect(const rdma_conn_param& parameters);
    void check_request() const;
    // As in Linux, a refusal of this or of establish() rejects the connection.
    void accept(const rdma_conn_param& parameters);
    void reject(const void* private_data, std::uint8_t length, MessageStatus reason);
    void establish();
    // False if the connection was established already.
    bool notify(ibv_event_type event);
    // True if an event is queued or will be.
    bool disconnect();
    void take_request(const std::shared_ptr<Peer>& peer, const Message& request);
    void peer_timed_out();

    // transit.cpp: between simulated hosts, what a peer says waits for as long as fault rules would keep it.
    void received(const Message& message);
    void peer_lost();

    // attributes.cpp: what a queue pair needs to reach `attributes.qp_state`. Returns the mask.
    int describe_transition(ibv_qp_attr& attributes) const;

    [[nodiscard]] const ResolvedRoute& route() const noexcept { return route_; }
    [[nodiscard]] const Device& device() const;
    [[nodiscard]] const Peer* peer() const noexcept { return peer_.get(); }
    [[nodiscard]] const Offer& remote_offer() const noexcept { return remote_; }
    [[nodiscard]] bool is_datagram() const noexcept { return qp_type_ == IBV_QPT_UD; }
    [[nodiscard]] bool is_established() const noexcept { return state_ == State::established; }
    [[nodiscard]] bool has_lost_device() const noexcept { return state_ == State::removed; }
    [[nodiscard]] bool is_closed() const noexcept { return state_ == State::closed; }
    [[nodiscard]] bool is_inherited() const noexcept { return state_ == State::inherited; }

    void* owner = nullptr;  // The program's handle.
    ibv_ece local_ece{};

private:
    enum class State : std::uint8_t {
        idle,
        bound,
        listening,
        address_resolved,
        resolving_route,
        route_resolved,
        request_sent,
        request_received,
        reply_sent,
        reply_received,
        established,
        disconnect_sent,
        disconnect_received,
        finished,
        removed,
        closed,
        inherited,
    };
    // What the timer is running for.
    enum class Alarm : std::uint8_t {
        route,
        next_look,
        injected_rejection,
        injected_timeout,
        late_ready,
        unanswered_disconnect,
        time_wait,
    };

    void require(bool allowed, const char* remedy) const;
    void require_usable() const;
    std::unique_ptr<Event> make_event(int type, int status = 0);
    void post(std::unique_ptr<Event> event);
    void post(int type, int status = 0) { post(make_event(type, status)); }
    void release() noexcept;
    void leave_network() noexcept;
    void set_alarm(Alarm alarm, std::uint64_t delay_ns) noexcept;

    void bind(const Address& address, PortUse use);
    void use_device_of(const Address& address);
    void finish_route();
    [[nodiscard]] std::optional<Address> source_for(const Address& from, const Address& destination) const;
    [[nodiscard]] const Device& owner_of(const Address& address) const;
    [[nodiscard]] std::uint32_t qkey() const noexcept;

    [[nodiscard]] Message make_message(MessageKind kind, MessageStatus status = MessageStatus::success) const noexcept;
    [[nodiscard]] Message make_offer(MessageKind kind, const rdma_conn_param& parameters) const;
    std::unique_ptr<Event> make_event(int type, const Message& cause);
    bool has_injected_fault();
    void set_peer(std::shared_ptr<Peer> peer);
    void send_request(const Peer* outdated);
    void timer_expired();
    void time_out();
    bool ask_again();
    void request_failed(const Message& answer);
    void take(const Message& message);
    void take_loss();
    void take_ready();
    void take_late_ready();
    void become_established();
    void give_up_setup() noexcept;
    void take_reply(const Message& reply);
    void take_datagram_reply(const Message& reply);
    void take_reject(const Message& rejection);
    void take_disconnect_request();
    void give_up_disconnecting();
    void post_disconnected(int status = 0);
    void enter_time_wait() noexcept;
    void catch_up() noexcept;
    void say_goodbye() noexcept;
    void drop_peer() noexcept;
    void finish() noexcept;

    // With no message, it is the news that the peer has gone.
    struct InTransit {
        std::optional<Message> message;
        std::uint64_t due_ns;
    };
    [[nodiscard]] settings::Crossing crossing() const noexcept;
    bool hold(const Message* message);
    void deliver_held();

    Manager& manager_;
    const rdma_port_space space_;
    const ibv_qp_type qp_type_;
    const std::uint32_t starting_psn_;
    const std::uint32_t number_;
    State state_ = State::idle;

    EventChannel* channel_ = nullptr;
    std::list<std::unique_ptr<Event>> events_;  // Not yet fetched, oldest first.

    std::uint8_t type_of_service_ = 0;
    std::optional<std::uint8_t> ack_timeout_;
    bool reuse_address_ = false;
    bool ipv6_only_ = false;

    ResolvedRoute route_;
    std::unique_ptr<Binding> binding_;
    std::vector<Membership> memberships_;

    std::shared_ptr<Peer> peer_;
    std::unique_ptr<Message> request_;  // Kept while it may have to go to another peer.
    std::uint32_t remote_number_ = 0;
    Offer remote_{};
    std::uint8_t responder_resources_ = 0;
    std::uint8_t initiator_depth_ = 0;
    std::uint8_t retry_count_ = 0;
    unsigned looks_ = 0;
    Alarm alarm_ = Alarm::route;
    Timer timer_;
    std::list<InTransit> in_transit_;
    std::optional<Timer> transit_timer_;
};

}  // namespace anyverbs::nic::cm
