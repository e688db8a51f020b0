#include "nic/links/shm/node.hpp"

#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <string>
#include <utility>

namespace anyverbs::nic::shm {

namespace {

// Node 0 would give the special queue pair numbers 0 and 1, and the last node the multicast number.
constexpr std::uint32_t first_node = 1;
constexpr std::uint32_t usable_nodes = node_count - 2;
constexpr std::uint64_t accept_retry_ns = 20'000'000;

std::string node_name(std::uint32_t node) { return fmt::format("node/{}", node); }
std::string multicast_name(std::uint32_t node) { return fmt::format("multicast/{}", node); }

ShmLink& link_of(const Worker& worker) noexcept { return static_cast<ShmLink&>(*worker.local); }

}  // namespace

Outgoing::Outgoing(Node& own, Descriptor socket, std::uint32_t to)
    : node(to),
      peer(
          own.core_, std::move(socket),
          [&own, this](const Message& message, const Descriptor& file) { return own.on_message(*this, message, file); },
          [&own, this] { own.close(*this); }) {}

Incoming::Incoming(Node& own, Descriptor socket)
    : peer(
          own.core_, std::move(socket),
          [&own, this](const Message& message, const Descriptor& file) { return own.on_message(*this, message, file); },
          [&own, this] { own.close(*this); }) {}

Node::Node(Core& core, NodeChoice choice)
    : core_(core),
      choice_(choice),
      rendezvous_(core.settings.site()),
      introductions_(core, file_.descriptor()),
      accept_retry_(core.control.timers, [this] { listen(); }) {
    Directory& own = file_.directory();
    own.incarnation = random_bits();
    own.pid = getpid();
    own.version = protocol;
    if (core.settings.direct_copy != settings::DirectCopy::off) own.own_address = address_of(&own);
    // Fails harmlessly where there is no Yama.
    if (core.settings.direct_copy == settings::DirectCopy::on) prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
}

void Node::vouch_with_this_thread() noexcept {
    Directory& own = file_.directory();
    own.life = static_cast<std::uint32_t>(own_thread_id());
    robust_head_.list.next = &robust_entry_;
    robust_entry_.next = &robust_head_.list;
    robust_head_.futex_offset = static_cast<long>(address_of(&own.life) - address_of(&robust_entry_));
    syscall(SYS_set_robust_list, &robust_head_, sizeof robust_head_);
}

void Node::close_connections() noexcept {
    incoming_.clear();
    outgoing_.clear();
}

// Starting at random makes it unlikely that a new process gets the numbers of one that has just died. Short queue pair
// numbers need a low node, so whoever has no use for them tries those last.
std::uint32_t Node::claim_node() {
    constexpr std::uint32_t low = low_nodes - first_node;
    const bool wants_low = listeners_.empty() && std::ranges::any_of(core_.devices, [](const Device& device) {
                               return device.caps().qpn_mask != low_24_bits;
                           });
    const std::uint32_t first = wants_low ? 0 : low;
    const std::uint32_t preferred = wants_low ? low : usable_nodes - low;
    for (std::uint32_t tries = 0; tries < usable_nodes; ++tries) {
        const auto place = tries < preferred ? (directory().incarnation % preferred + tries) % preferred : tries;
        const std::uint32_t node = first_node + static_cast<std::uint32_t>(first + place) % usable_nodes;
        if (node % choice_.modulus != choice_.remainder) continue;
        Descriptor socket = rendezvous_.claim(node_name(node));
        if (!socket) continue;
        listeners_.emplace_back().socket = std::move(socket);
        listen();
        return node;
    }
    refuse(ENOMEM,
           "fabric {} has {} processes, which is the limit. One counts again for each {} queue pairs. Separate jobs "
           "with --fabric",
           core_.settings.site(), usable_nodes, queues_per_node);
}

void Node::listen() {
    for (Listener& listener : listeners_) {
        if (!listener.watch) listener.watch.emplace(core_.reactor, listener.socket.get(), [this] { accept(); });
    }
}

void Node::accept() {
    const Exclusive all(core_);
    try {
        for (const Listener& listener : listeners_) {
            while (Descriptor socket = Rendezvous::accept(listener.socket)) {
                auto connection = std::make_unique<Incoming>(*this, std::move(socket));
                const Incoming* name = connection.get();
                incoming_.emplace(name, std::move(connection));
            }
        }
    } catch (const std::exception& error) {
        // The peer stays in the backlog, which would keep this thread spinning.
        complain(error.what());
        for (Listener& listener : listeners_) listener.watch.reset();
        accept_retry_.start(accept_retry_ns);
    }
}

Outgoing* Node::connect(std::uint32_t node) {
    if (const auto found = outgoing_.find(node); found != outgoing_.end()) return &found->second;
    Descriptor socket = rendezvous_.connect(node_name(node));
    if (!socket) return nullptr;
    return &outgoing_.try_emplace(node, *this, std::move(socket), node).first->second;
}

Outbound& Node::open_channel(Outgoing& connection, ShmLink& from, std::uint32_t first_qpn) {
    // Once it has said hello, its place in the file is taken.
    connection.channels.reserve(std::bit_ceil(connection.channels.size() + 1));
    Outbound& outbound = *connection.channels.emplace_back(std::make_unique<Outbound>(from, connection, first_qpn));
    // So that catching up, before a control call, finds what this process has sent to itself.
    if (core_.queues.owns(number_at(connection.node))) {
        accept();
        for (const auto& [name, incoming] : incoming_) {
            if (incoming->peer.pid() == directory().pid) incoming->peer.take_messages();
        }
        connection.peer.take_messages();
    }
    return outbound;
}

void Node::meet(Worker& from, std::uint32_t qpn) {
    const QpContext* own = core_.queues.find_qp(qpn);
    link_of(from).open_route(qpn, own != nullptr && own->transport() == TransportType::xrc);
}

void Node::hurry(Outgoing& connection, bool by_force) noexcept {
    if (connection.peer.met()) return;
    const Exclusive all(core_, std::try_to_lock);
    if (!all) return;
    connection.peer.take_messages();
    if (connection.peer.met() || !by_force) return;
    if (const Descriptor file = connection.peer.fetch_file(connection.node))
        on_message(connection, {.kind = Message::Kind::welcome}, file);
}

Outgoing* Node::reach(std::uint32_t node, bool& pending) noexcept {
    auto found = outgoing_.find(node);
    if (found == outgoing_.end() || found->second.channels.empty()) {
        const Exclusive all(core_, std::try_to_lock);
        pending = !all;
        try {
            if (!all || link_of(core_.workers.first()).open_route(number_at(node), true) == nullptr) return nullptr;
        } catch (const std::exception& error) {
            complain(error.what());
            return nullptr;
        }
        found = outgoing_.find(node);
    }
    Outgoing& connection = found->second;
    if (!connection.peer.met()) hurry(connection, connection.peer.is_stopped());
    pending = !connection.peer.met();
    return &connection;
}

ForeignRecord Node::foreign_record(std::uint32_t qpn) noexcept {
    const QueueTable& queues = core_.queues;
    if (queues.owns(qpn)) return {{std::shared_ptr<void>(), &queues.qp_record(qpn)}, false};
    if (const auto opened = queues.opened.find(qpn); opened != queues.opened.end() && opened->second->foreign_record())
        return {opened->second->foreign_record(), false};
    bool pending = false;
    const Outgoing* owner = reach(node_of(qpn), pending);
    if (owner == nullptr || owner->records == nullptr) return {nullptr, pending};
    return {{owner->peer.directory_mapping(), &owner->records->queue_pairs[index_of(qpn)]}, false};
}

std::optional<KeyRecord> Node::foreign_key(std::uint32_t qpn, std::uint32_t key) noexcept {
    bool pending = false;
    const Outgoing* owner = reach(node_of(qpn), pending);
    if (owner == nullptr || owner->records == nullptr) return std::nullopt;
    const KeyRecord& shared = owner->peer.directory()->keys[slot_of(key)];
    return shared.open_key() == key ? std::optional(shared) : std::nullopt;
}

// Each process marks itself before it looks for others, so of any two, at least one finds the other.
bool Node::meet_multicast_peers() {
    if (!multicast_mark_) {
        Descriptor mark = rendezvous_.mark(multicast_name(number()));
        for (std::uint32_t node = first_node; node < first_node + usable_nodes; ++node) {
            if (rendezvous_.is_marked(multicast_name(node)) &&
                link_of(core_.workers.first()).open_route(number_at(node), true) != nullptr)
                awaited_.push_back(node);
        }
        multicast_mark_ = std::move(mark);
    }
    std::erase_if(awaited_, [this](std::uint32_t node) {
        bool pending = false;
        const Outgoing* connection = reach(node, pending);
        return !pending || connection == nullptr || connection->peer.is_stopped();
    });
    return awaited_.empty();
}

// A process with several nodes is known by its first.
std::bitset<node_count> Node::members_of(const ibv_gid& group) const noexcept {
    std::bitset<node_count> nodes;
    const auto consider = [&](const PeerProcess& peer) {
        Directory* directory = peer.directory();
        if (directory != nullptr && directory->members_of(group) != 0)
            nodes.set(directory->node_numbers[0] % node_count);
    };
    for (const auto& [name, connection] : incoming_) consider(connection->peer);
    for (const auto& [node, connection] : outgoing_) consider(connection.peer);
    return nodes;
}

void Node::forget_share(std::uint32_t serial) noexcept {
    for (const auto& [name, connection] : incoming_) {
        if (connection->lent_shares.erase(serial) != 0)
            connection->peer.send({.kind = Message::Kind::forget_share, .number = serial});
    }
}

bool Node::on_message(Outgoing& connection, const Message& message, const Descriptor& file) noexcept {
    if (message.kind == Message::Kind::welcome) {
        if (connection.peer.met()) return true;
        connection.peer.meet(file, file_);
        if (Directory* theirs = connection.peer.directory()) connection.records = theirs->records_of(connection.node);
        for (const auto& outbound : connection.channels) outbound->face_peer();
        if (connection.records != nullptr)
            core_.workers.for_each(
                [&](const Worker& worker) { link_of(worker).on_met(connection.node, connection.records); });
        return true;
    }
    for (const auto& outbound : connection.channels) {
        if (message.kind == Message::Kind::forget_share) outbound->shortcut().forget_share(message.number);
        if (message.kind == Message::Kind::share && message.channel == outbound->channel_offset())
            outbound->shortcut().add_share(message, file);
    }
    return message.kind == Message::Kind::share || message.kind == Message::Kind::forget_share;
}

bool Node::on_message(Incoming& connection, const Message& message, const Descriptor& file) noexcept {
    try {
        if (message.kind == Message::Kind::hello) attach_channel(connection, message, file);
        if (message.kind == Message::Kind::want_share) lend_share(connection, message);
    } catch (const std::exception& error) {
        complain(error.what());
        return message.kind != Message::Kind::hello;
    }
    return message.kind == Message::Kind::hello || message.kind == Message::Kind::want_share;
}

void Node::attach_channel(Incoming& connection, const Message& hello, const Descriptor& file) {
    if (!file) refuse(EMFILE, "cannot take a peer's channel: too many open files. Raise the limit with `ulimit -n`");
    const bool is_first = !connection.peer.met();
    if (is_first) connection.peer.meet(file, file_);
    connection.node = hello.number % node_count;
    std::shared_ptr<ChannelMapping> mapping;
    for (auto own = outgoing_.begin(); connection.peer.is_self() && own != outgoing_.end(); ++own) {
        for (const auto& outbound : own->second.channels) {
            if (outbound->channel_offset() == hello.channel) mapping = outbound->mapping();
        }
    }
    if (!mapping) mapping = std::make_shared<ChannelMapping>(file, hello.channel);
    Worker& worker = core_.workers[std::min(mapping->channel().settle_lane(directory()), core_.workers.count() - 1)];
    connection.channels.reserve(std::bit_ceil(connection.channels.size() + 1));
    connection.channels.push_back(std::make_unique<Inbound>(link_of(worker), connection.peer, std::move(mapping),
                                                            connection.node, hello.worker % max_workers));
    if (is_first) introductions_.make(connection.welcome, {.kind = Message::Kind::welcome});
    worker.wake_thread();
}

void Node::lend_share(Incoming& connection, const Message& wish) const {
    const Share* share = core_.shared_files.find(wish.number);
    if (share == nullptr) {
        connection.peer.send({.kind = Message::Kind::forget_share, .number = wish.number});
        return;
    }
    connection.lent_shares.insert(wish.number);
    if (const auto path = share->open_path(); *path) {
        connection.peer.send({.kind = Message::Kind::share,
                              .number = wish.number,
                              .writable = share->range.writable ? 1U : 0U,
                              .address = share->address,
                              .length = share->length,
                              .offset = share->range.offset,
                              .channel = wish.channel},
                             {path->get()});
    }
}

void Node::close(Outgoing& connection) noexcept {
    for (const auto& outbound : connection.channels) outbound->give_up();
    for (const auto& outbound : connection.channels) file_.give_back(outbound->channel_offset());
    const std::uint32_t node = connection.node;
    core_.workers.for_each([&](const Worker& worker) { link_of(worker).on_gone(node); });
    outgoing_.erase(node);
}

// What the peer sent before it went is still delivered.
void Node::close(Incoming& connection) noexcept {
    for (const auto& inbound : connection.channels) {
        Worker& worker = inbound->link().worker();
        { const WithoutProxy replayed(worker); }
        inbound->drain();
        worker.announce_completions();
        worker.wake_thread();
    }
    incoming_.erase(&connection);
}

}  // namespace anyverbs::nic::shm
