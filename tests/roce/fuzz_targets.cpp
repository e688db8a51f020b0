// What libFuzzer drives, and a test drives with seeded mutations.
#include <fcntl.h>
#include <rdma/rdma_cma.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "nic/base/big_endian.hpp"
#include "nic/cm/mad.hpp"
#include "nic/links/roce/icrc.hpp"
#include "nic/links/roce/packet.hpp"
#include "nic/links/roce/steering.hpp"
#include "simulation.hpp"

namespace anyverbs::simulation {
namespace {

using namespace nic::roce;
namespace cm = nic::cm;

constexpr std::uint16_t listening_port = 7000;
constexpr std::size_t region_size = 8192;
constexpr unsigned efa_ud = 6;  // The kinds of queue pair before it are the transports.

void insist(bool holds, const char* promise) {
    if (holds) return;
    std::fprintf(stderr, "broken: %s\n", promise);
    std::abort();
}

Bytes to_bytes(const Packet& packet) {
    Bytes bytes(longest_headers + packet.length + 3);
    std::byte* payload = write_headers(packet, bytes.data());
    if (packet.payload != nullptr) std::copy_n(packet.payload, packet.length, payload);
    bytes.resize(payload - bytes.data() + ((packet.length + 3) & ~3U));
    return bytes;
}

// An input is a series of records: two bytes of length, one of choices, and a packet.
template <class Action>
void for_each_record(std::span<const std::byte> input, Action action) {
    while (input.size() >= 3) {
        nic::FieldReader fields(input);
        std::size_t length = 0;
        unsigned choices = 0;
        fields.number(length, 2);
        fields.number(choices, 1);
        length = std::min(length, fields.rest().size());
        action(choices, fields.rest().first(length));
        input = fields.rest().subspan(length);
    }
}

void add_record(Bytes& input, unsigned choices, std::span<const std::byte> packet) {
    input.insert(input.end(), {static_cast<std::byte>(packet.size() >> 8), static_cast<std::byte>(packet.size()),
                               static_cast<std::byte>(choices)});
    input.insert(input.end(), packet.begin(), packet.end());
}

rdma_event_channel* listening_channel() {
    static rdma_event_channel* const channel = [] {
        const Pair starts_the_link(TransportType::ud, {}, region_size);
        rdma_event_channel* made = rdma_create_event_channel();
        fcntl(made->fd, F_SETFL, O_NONBLOCK);
        for (const rdma_port_space space : {RDMA_PS_TCP, RDMA_PS_UDP}) {
            sockaddr_in address{.sin_family = AF_INET, .sin_port = htobe16(listening_port)};
            rdma_cm_id* listener = nullptr;
            insist(rdma_create_id(made, &listener, nullptr, space) == 0 &&
                       rdma_bind_addr(listener, reinterpret_cast<sockaddr*>(&address)) == 0 &&
                       rdma_listen(listener, 0) == 0,
                   "a listener can be made");
        }
        return made;
    }();
    return channel;
}

// Choices: 1 aims a packet at a queue pair, 2 gives it the key, and 4 aims a response at the sender, which has a read
// and a send outstanding.
void feed_pair(TransportType transport, const PairOptions& options, std::span<const std::byte> input) {
    Network& network = Network::get();
    Pair pair(transport, options, region_size);
    network.reset({}, 0);
    const auto session = std::make_shared<Packet>();
    const bool has_guard_bytes =
        std::ranges::count(input, Pair::guard) >= 4 || std::ranges::count(input, std::byte{}) == 0;
    network.set_tap([=](std::span<const std::byte> bytes) {
        const auto packet = parse(bytes);
        insist(packet.has_value(), "what we send is well formed");
        if (packet->is_request()) *session = *packet;
        const std::span payload(packet->payload, packet->length);
        insist(has_guard_bytes || packet->kind != Kind::read_response ||
                   std::search_n(payload.begin(), payload.end(), 8, Pair::guard) == payload.end(),
               "nothing outside the region is read");
        return false;
    });
    for (std::uint32_t index = 0; index < 3; ++index) pair.post_receive(index, index * 3000, 2000);
    if (transport != TransportType::uc && transport != TransportType::ud) pair.post(IBV_WR_RDMA_READ, 0, 0, 0, 3000);
    pair.post(IBV_WR_SEND_WITH_IMM, 1, 0, 0, 100);

    const Packet right = pair.request(Kind::send, 0);
    for_each_record(input, [&](unsigned choices, std::span<const std::byte> bytes) {
        auto packet = parse(bytes);
        if (!packet || (choices & 1) == 0) return network.inject(bytes);
        packet->destination = right.destination;
        packet->shared_queue = right.shared_queue;
        if ((choices & 2) != 0) {
            packet->key = right.key;
            packet->access_key = right.access_key;
            packet->remote_address = right.remote_address + static_cast<std::int16_t>(packet->remote_address);
        }
        if ((choices & 4) != 0) {
            packet->destination = right.source;
            packet->source = right.destination;
            packet->session = session->session;
        }
        network.inject(*packet);
        pair.poll();
    });
    network.run(10 * millisecond);
    insist(pair.guards_are_intact(), "nothing outside the region is written");
    pair.poll();
    insist(pair.sent.size() <= 2 && pair.received.size() <= 3, "nothing completes twice");
    network.reset({}, 0);
}

}  // namespace

void fuzz_packet(std::span<const std::byte> input) {
    insist(seat_for(input) < seats, "every packet has a seat");
    if (input.size() >= base_header + icrc_size)
        has_valid_icrc({Network::far_host(), Network::far_host(), 1, 0}, input);
    const auto packet = parse(input);
    if (!packet) return;
    insist(packet->payload >= input.data() && packet->payload + packet->length <= input.data() + input.size(),
           "the payload lies within the packet");
    const Bytes once = to_bytes(*packet);
    const auto again = parse(once);
    insist(again && once.size() == input.size() && to_bytes(*again) == once, "a packet survives writing and parsing");
}

// Choices: 1 puts in the number of the last connection that we spoke of, and 2 accepts and does not reject.
void fuzz_management(std::span<const std::byte> input) {
    rdma_event_channel* channel = listening_channel();
    Network& network = Network::get();
    network.reset({}, 0);
    const auto ours = std::make_shared<std::atomic<std::uint32_t>>(0);
    network.set_tap([ours](std::span<const std::byte> bytes) {
        const auto packet = parse(bytes);
        const auto mad = packet ? cm::decode({packet->payload, packet->length}) : std::nullopt;
        insist(mad.has_value(), "what we send is well formed");
        *ours = mad->message.sender;
        return false;
    });
    std::vector<rdma_cm_id*> ids;
    for_each_record(input, [&](unsigned choices, std::span<const std::byte> bytes) {
        Bytes datagram(bytes.begin(), bytes.end());
        if ((choices & 1) != 0 && datagram.size() >= 32) nic::FieldWriter(&datagram[28]).number(ours->load());
        if (const auto mad = cm::decode(datagram))
            insist(cm::decode(cm::encode(*mad)).has_value(), "a message survives encoding");
        network.inject_management(datagram);
        for (rdma_cm_event* event = nullptr; rdma_get_cm_event(channel, &event) == 0; rdma_ack_cm_event(event)) {
            if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST) continue;
            rdma_conn_param parameters{.qp_num = 7};
            (choices & 2) != 0 ? rdma_accept(event->id, &parameters) : rdma_reject(event->id, nullptr, 0);
            ids.push_back(event->id);
        }
    });
    for (rdma_cm_id* id : ids) rdma_destroy_id(id);
    network.reset({}, 0);
}

// The first byte picks a kind of queue pair.
void fuzz_responder(std::span<const std::byte> input) {
    if (input.empty()) return;
    const unsigned kind = std::to_integer<unsigned>(input[0]) % (efa_ud + 1);
    feed_pair(kind == efa_ud ? TransportType::ud : static_cast<TransportType>(kind), {.on_efa = kind == efa_ud},
              input.subspan(1));
    // The link then forgets the pair. After a run that keeps memory, libFuzzer would search the whole heap for leaks.
    Network::get().run(30'000 * millisecond);
}

std::vector<Bytes> seeds_for(void (*target)(std::span<const std::byte>)) {
    std::vector<Bytes> seeds;
    if (target == fuzz_management) {
        for (const bool datagram : {false, true}) {
            Bytes& input = seeds.emplace_back();
            for (unsigned kind = datagram ? 0x17 : 0x10; kind <= (datagram ? 0x18 : 0x16); ++kind) {
                const cm::Mad mad{
                    .message = {.kind = static_cast<cm::MessageKind>(kind), .sender = 9, .path = {.mtu = IBV_MTU_1024}},
                    .service_id = cm::service_id_of(datagram ? RDMA_PS_UDP : RDMA_PS_TCP, listening_port)};
                if (mad.message.kind != cm::MessageKind::reject)
                    add_record(input, cm::is_request(mad.message.kind) ? 2 : 1, cm::encode(mad));
            }
        }
        return seeds;
    }
    for (unsigned pair = 0; pair <= efa_ud; ++pair) {
        const TransportType transport = pair == efa_ud ? TransportType::srd : static_cast<TransportType>(pair);
        Bytes input{static_cast<std::byte>(pair)};
        std::uint32_t psn = 0;
        const auto add = [&](Kind kind, bool first, bool last, std::uint32_t length, std::uint32_t total) {
            const bool request = kind < Kind::read_response;
            const Bytes packet = to_bytes({.transport = transport,
                                           .kind = kind,
                                           .first = first,
                                           .last = last,
                                           .is_datagram_part = pair == efa_ud && kind == Kind::send,
                                           .mtu = IBV_MTU_1024,
                                           .syndrome = syndrome::accepted,
                                           .psn = request ? psn++ : total,
                                           .total = total,
                                           .length = length});
            if (target == fuzz_packet) seeds.push_back(packet);
            add_record(input, request ? 3 : 5, packet);
        };
        add(Kind::send, true, true, 8, 0);
        add(Kind::send, true, false, 1024, 0);
        add(Kind::send, false, true, 10, 0);
        add(Kind::write, true, false, 1024, 1100);
        add(Kind::write, false, true, 76, 0);
        add(Kind::read, true, true, 0, 1000);
        add(Kind::fetch_add, true, true, 0, 0);
        add(Kind::read_response, true, false, 1024, 0);
        add(Kind::acknowledge, true, true, 0, 3);
        if (target == fuzz_responder) seeds.push_back(input);
    }
    return seeds;
}

}  // namespace anyverbs::simulation
