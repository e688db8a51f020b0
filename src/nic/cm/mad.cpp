#include "nic/cm/mad.hpp"

#include <algorithm>
#include <cstring>

#include "nic/protocol/device.hpp"

namespace anyverbs::nic::cm {
namespace {

constexpr std::size_t header_size = 24;
constexpr std::uint32_t connection_management_send = 0x01070203;  // Base version, class, class version and method.
constexpr std::uint8_t response_timeout = 20;                     // 4.096 us * 2^20, as Linux asks.
constexpr std::uint8_t service_timeout = 24;
constexpr std::uint8_t most_retries = 15;
constexpr std::size_t ip_header_size = 36;

// These two give fields by the byte and bit offsets of the specification's tables, which count from the top bit.
class Unpacker {
public:
    explicit Unpacker(const std::byte* bytes) noexcept : bytes_(bytes) {}

    template <class T>
    void field(T& value, std::size_t byte, unsigned bit, unsigned width) const noexcept {
        std::uint64_t sum = 0;
        for (std::size_t at = 8 * byte + bit, end = at + width; at != end; ++at)
            sum = sum << 1 | (std::to_integer<unsigned>(bytes_[at / 8]) >> (7 - at % 8) & 1);
        value = static_cast<T>(sum);
    }
    void fixed(std::uint64_t /*value*/, std::size_t /*byte*/, unsigned /*bit*/, unsigned /*width*/) const noexcept {}
    void raw(void* value, std::size_t byte, std::size_t size) const noexcept {
        std::memcpy(value, bytes_ + byte, size);
    }

private:
    const std::byte* bytes_;
};

class Packer {
public:
    explicit Packer(std::byte* zeros) noexcept : bytes_(zeros) {}

    template <class T>
    void field(const T& value, std::size_t byte, unsigned bit, unsigned width) const noexcept {
        fixed(static_cast<std::uint64_t>(value), byte, bit, width);
    }
    void fixed(std::uint64_t value, std::size_t byte, unsigned bit, unsigned width) const noexcept {
        for (std::size_t at = 8 * byte + bit; width != 0; ++at)
            bytes_[at / 8] |= static_cast<std::byte>((value >> --width & 1) << (7 - at % 8));
    }
    void raw(const void* value, std::size_t byte, std::size_t size) const noexcept {
        std::memcpy(bytes_ + byte, value, size);
    }

private:
    std::byte* bytes_;
};

// Fields that are not stored as they are sent.
struct Coded {
    std::uint8_t transport;
    std::uint8_t ack_timeout;
    std::uint32_t flow_label;
    std::uint16_t reason;
    std::uint32_t xrc_qp;
    std::array<std::uint8_t, 3> vendor;
    std::uint8_t ip_versions;
};

template <class Fields>
void ip_addressing(const Fields& fields, Mad& mad, Coded& coded, std::size_t at) noexcept {
    const ibv_sa_path_rec& path = mad.message.path;
    const bool ipv4 = is_ipv4(path.sgid);
    fields.field(coded.ip_versions, at, 0, 12);
    fields.field(mad.source_port, at + 2, 0, 16);
    for (std::size_t byte = ipv4 ? 12 : 0; byte < sizeof(ibv_gid); ++byte) {
        fields.fixed(path.sgid.raw[byte], at + 4 + byte, 0, 8);
        fields.fixed(path.dgid.raw[byte], at + 20 + byte, 0, 8);
    }
    fields.raw(mad.message.private_data.data(), at + ip_header_size, private_data_room(mad.message.kind));
}

template <class Fields>
void request(const Fields& fields, Mad& mad, Coded& coded) noexcept {
    Offer& offer = mad.message.offer;
    ibv_sa_path_rec& path = mad.message.path;
    fields.field(offer.ece.vendor_id, 5, 0, 24);
    fields.field(mad.service_id, 8, 0, 64);
    fields.raw(&mad.guid, 16, sizeof mad.guid);
    fields.field(offer.qp_number, 32, 0, 24);
    fields.field(offer.responder_resources, 35, 0, 8);
    fields.field(offer.initiator_depth, 39, 0, 8);
    fields.fixed(response_timeout, 43, 0, 5);
    fields.field(coded.transport, 43, 5, 2);
    fields.field(offer.flow_control, 43, 7, 1);
    fields.field(offer.starting_psn, 44, 0, 24);
    fields.fixed(response_timeout, 47, 0, 5);
    fields.field(offer.retry_count, 47, 5, 3);
    fields.fixed(Device::default_pkey, 48, 0, 16);
    fields.field(path.mtu, 50, 0, 4);
    fields.field(offer.rnr_retry_count, 50, 5, 3);
    fields.fixed(most_retries, 51, 0, 4);
    fields.field(offer.srq, 51, 4, 1);
    fields.field(mad.is_xrc, 51, 7, 1);
    fields.fixed(UINT32_MAX, 52, 0, 32);  // Both LIDs are permissive.
    fields.raw(&path.sgid, 56, sizeof path.sgid);
    fields.raw(&path.dgid, 72, sizeof path.dgid);
    fields.field(coded.flow_label, 88, 0, 20);
    fields.field(path.rate, 91, 2, 6);
    fields.field(path.traffic_class, 92, 0, 8);
    fields.field(path.hop_limit, 93, 0, 8);
    fields.field(coded.ack_timeout, 95, 0, 5);
    ip_addressing(fields, mad, coded, 140);
}

template <class Fields>
void reply(const Fields& fields, Mad& mad, Coded& coded) noexcept {
    constexpr std::uint8_t ack_delay = 15;
    Offer& offer = mad.message.offer;
    fields.field(offer.qp_number, 12, 0, 24);
    fields.field(coded.xrc_qp, 16, 0, 24);
    for (std::size_t part = 0; part < coded.vendor.size(); ++part)
        fields.field(coded.vendor[part], 15 + 4 * part, 0, 8);
    fields.field(offer.starting_psn, 20, 0, 24);
    fields.field(offer.responder_resources, 24, 0, 8);
    fields.field(offer.initiator_depth, 25, 0, 8);
    fields.fixed(ack_delay, 26, 0, 5);
    fields.field(offer.flow_control, 26, 7, 1);
    fields.field(offer.rnr_retry_count, 27, 0, 3);
    fields.field(offer.srq, 27, 3, 1);
    fields.raw(&mad.guid, 28, sizeof mad.guid);
    fields.raw(mad.message.private_data.data(), 36, private_data_room(MessageKind::reply));
}

// All that follows the common header.
template <class Fields>
void body(const Fields& fields, Mad& mad, Coded& coded) noexcept {
    Message& message = mad.message;
    const MessageKind kind = message.kind;
    fields.field(kind == MessageKind::datagram_reply ? message.receiver : message.sender, 0, 0, 32);
    if (kind != MessageKind::request && kind < MessageKind::datagram_request) fields.field(message.receiver, 4, 0, 32);
    switch (kind) {
        case MessageKind::request: return request(fields, mad, coded);
        case MessageKind::reply: return reply(fields, mad, coded);
        case MessageKind::receipt: fields.field(mad.about, 8, 0, 2); return fields.fixed(service_timeout, 9, 0, 5);
        case MessageKind::reject:
            fields.field(mad.about, 8, 0, 2);
            fields.field(coded.reason, 10, 0, 16);
            if (message.status ==
                MessageStatus::given_up) {  // The sender may not know the receiver's id, and names itself.
                fields.fixed(sizeof mad.guid, 9, 0, 7);
                fields.raw(&mad.guid, 12, sizeof mad.guid);
            }
            return fields.raw(message.private_data.data(), 84, private_data_room(kind));
        case MessageKind::disconnect_request: return fields.field(mad.remote_qp, 8, 0, 24);
        case MessageKind::datagram_request:
            fields.fixed(Device::default_pkey, 4, 0, 16);
            fields.field(mad.service_id, 8, 0, 64);
            return ip_addressing(fields, mad, coded, 16);
        case MessageKind::datagram_reply:
            fields.field(coded.reason, 4, 0, 8);
            fields.field(message.offer.qp_number, 8, 0, 24);
            fields.field(mad.service_id, 12, 0, 64);
            fields.field(message.offer.qkey, 20, 0, 32);
            return fields.raw(message.private_data.data(), 96, private_data_room(kind));
        default: return;
    }
}

template <class Fields>
void header(const Fields& fields, Mad& mad, std::uint32_t& versions, std::uint16_t& attribute) noexcept {
    fields.field(versions, 0, 0, 32);
    fields.field(mad.transaction, 8, 0, 64);
    fields.field(attribute, 16, 0, 16);
    fields.field(mad.message.offer.ece.options, 20, 0, 32);
}

constexpr std::uint8_t transport_uc = 1;
constexpr std::uint8_t transport_extended = 3;

}  // namespace

MadBytes encode(const Mad& original) noexcept {
    Mad mad = original;
    Message& message = mad.message;
    const std::uint32_t vendor = message.offer.ece.vendor_id;
    Coded coded{
        .transport = mad.is_xrc                      ? transport_extended
                     : message.qp_type == IBV_QPT_UC ? transport_uc
                                                     : std::uint8_t{0},
        .ack_timeout = static_cast<std::uint8_t>(std::min(message.path.packet_life_time + 1, 31)),
        .flow_label = be32toh(message.path.flow_label),
        .reason = static_cast<std::uint16_t>(message.status),
        .xrc_qp = mad.is_xrc && message.kind == MessageKind::reply ? std::exchange(message.offer.qp_number, 0) : 0,
        .vendor = {static_cast<std::uint8_t>(vendor >> 16), static_cast<std::uint8_t>(vendor >> 8),
                   static_cast<std::uint8_t>(vendor)},
        .ip_versions = static_cast<std::uint8_t>(is_ipv4(message.path.sgid) ? 4 : 6)};
    MadBytes bytes{};
    std::uint32_t versions = connection_management_send;
    auto attribute = static_cast<std::uint16_t>(message.kind);
    header(Packer(bytes.data()), mad, versions, attribute);
    body(Packer(&bytes[header_size]), mad, coded);
    return bytes;
}

std::optional<Mad> decode(std::span<const std::byte> bytes) noexcept {
    if (bytes.size() != sizeof(MadBytes)) return std::nullopt;
    Mad mad{};
    Message& message = mad.message;
    std::uint32_t versions = 0;
    std::uint16_t attribute = 0;
    header(Unpacker(bytes.data()), mad, versions, attribute);
    if (versions != connection_management_send || attribute < static_cast<std::uint16_t>(MessageKind::request) ||
        attribute > static_cast<std::uint16_t>(MessageKind::datagram_reply))
        return std::nullopt;
    message.kind = static_cast<MessageKind>(attribute);
    Coded coded{};
    body(Unpacker(&bytes[header_size]), mad, coded);

    message.status = coded.reason > UINT8_MAX ? MessageStatus::rejected : static_cast<MessageStatus>(coded.reason);
    if (message.kind == MessageKind::reply) {
        message.offer.ece.vendor_id = coded.vendor[0] << 16 | coded.vendor[1] << 8 | coded.vendor[2];
        if (message.offer.qp_number == 0) message.offer.qp_number = coded.xrc_qp;
    }
    if (!is_request(message.kind)) return mad;
    message.qp_type = message.kind == MessageKind::datagram_request ? IBV_QPT_UD
                      : coded.transport == transport_extended       ? IBV_QPT_XRC_SEND
                      : coded.transport == transport_uc             ? IBV_QPT_UC
                                                                    : IBV_QPT_RC;
    message.path.packet_life_time = std::max(coded.ack_timeout, std::uint8_t{1}) - 1;
    message.path.flow_label = htobe32(coded.flow_label);
    if (coded.ip_versions != 4 && coded.ip_versions != 6) mad.service_id = 0;  // Nobody listens for that.
    return mad;
}

}  // namespace anyverbs::nic::cm
