// The serialised forms of RemoteBuffer and Address. Each starts with a letter and a version.
#include <cstring>

#include "anyverbs/verbs/address.hpp"
#include "anyverbs/verbs/memory.hpp"
#include "api/failure.hpp"
#include "api/wire.hpp"

namespace anyverbs {

using namespace detail;

namespace {

constexpr std::byte format_version{1};
constexpr std::byte buffer_letter{'B'};
constexpr std::byte address_letter{'A'};

void check_form(const char* call, Bytes bytes, std::byte letter, std::size_t size) {
    if (bytes.size() != size) fail(call, EBADMSG, "it takes exactly {} bytes, and got {}", size, bytes.size());
    if (bytes[0] != letter) fail(call, EBADMSG, "these bytes did not come from the matching serialize()");
    if (bytes[1] != format_version) {
        fail(call, EBADMSG, "these bytes have format {}, and this anyverbs knows only 1", static_cast<int>(bytes[1]));
    }
}

}  // namespace

std::array<std::byte, RemoteBuffer::serialized_size> RemoteBuffer::serialize() const noexcept {
    std::array<std::byte, serialized_size> bytes{buffer_letter, format_version};
    store(&bytes[4], key);
    store(&bytes[8], address);
    store(&bytes[16], length);
    return bytes;
}

RemoteBuffer RemoteBuffer::parse(Bytes bytes) {
    check_form("RemoteBuffer::parse", bytes, buffer_letter, serialized_size);
    return {load<std::uint64_t>(&bytes[8]), load<std::uint64_t>(&bytes[16]), load<std::uint32_t>(&bytes[4])};
}

std::array<std::byte, Address::serialized_size> Address::serialize() const noexcept {
    std::array<std::byte, serialized_size> bytes{address_letter, format_version, static_cast<std::byte>(transport),
                                                 std::byte{reads}};
    store(&bytes[4], lid);
    store(&bytes[6], mtu);
    store(&bytes[8], number);
    store(&bytes[12], psn);
    store(&bytes[16], key);
    std::memcpy(&bytes[24], gid.data(), gid.size());
    return bytes;
}

Address Address::parse(Bytes bytes) {
    check_form("Address::parse", bytes, address_letter, serialized_size);
    Address address{.transport = static_cast<Transport>(bytes[2]),
                    .lid = load<std::uint16_t>(&bytes[4]),
                    .number = load<std::uint32_t>(&bytes[8]),
                    .key = load<std::uint64_t>(&bytes[16]),
                    .psn = load<std::uint32_t>(&bytes[12]),
                    .mtu = load<std::uint16_t>(&bytes[6]),
                    .reads = load<std::uint8_t>(&bytes[3])};
    if (address.transport > Transport::srd) {
        fail("Address::parse", EBADMSG, "there is no transport {}", static_cast<int>(address.transport));
    }
    std::memcpy(address.gid.data(), &bytes[24], address.gid.size());
    return address;
}

}  // namespace anyverbs
