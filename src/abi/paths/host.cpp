#include "abi/paths/host.hpp"

#include <netinet/in.h>
#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "abi/paths/next.hpp"

namespace anyverbs::abi::paths {
namespace {

constexpr auto host_names = [] {
    std::array<std::array<char, sizeof "host253">, settings::max_hosts> names{};
    for (unsigned number = 0; number < names.size(); ++number) {
        char* end = std::ranges::copy(settings::host_prefix, names[number].data()).out;
        for (const unsigned unit : {100, 10, 1}) {
            if (number >= unit || unit == 1) *end++ = static_cast<char>('0' + number / unit % 10);
        }
    }
    return names;
}();

std::string_view trimmed(std::string_view text) {
    while (text.starts_with(' ') || text.starts_with('\t')) text.remove_prefix(1);
    while (text.ends_with(' ') || text.ends_with('\t')) text.remove_suffix(1);
    return text;
}

std::string_view variable(const char* name, std::string_view otherwise) {
    const char* value = std::getenv(name);
    return value != nullptr && *value != '\0' ? trimmed(value) : otherwise;
}

bool begins_with_letter(std::string_view text, char lower_case) {
    text = trimmed(text);
    return !text.empty() && (text.front() | 0x20) == lower_case;
}

// The NIC reports mistakes in these variables, so a first letter is enough to tell "efa" and "infiniband" by.
Host read_host() {
    const auto number = settings::host_named(variable("ANYVERBS_HOST", ""));
    if (!number) return {.is_known = true};
    const std::uint64_t digest = digest_of(variable("ANYVERBS_FABRIC", "default"));
    Host host{.fabric_digest = static_cast<std::uint32_t>(digest ^ digest >> 32), .number = *number, .is_known = true};
    const bool is_infiniband = begins_with_letter(variable("ANYVERBS_LINK", "ib"), 'i');
    for (std::string_view kinds = variable("ANYVERBS_NIC", ""); host.rails < settings::max_nics;) {
        if (is_infiniband && !begins_with_letter(kinds, 'e')) host.infiniband_rails |= 1U << host.rails;
        ++host.rails;
        const std::size_t comma = kinds.find(',');
        if (comma == std::string_view::npos) break;
        kinds.remove_prefix(comma + 1);
    }
    return host;
}

constinit std::atomic<Host> the_host{};
static_assert(std::atomic<Host>::is_always_lock_free);

[[gnu::constructor]] void read_host_early() { own_host(); }

Content read_name(int /*device*/, std::uint32_t /*index*/) {
    thread_local std::array<char, sizeof "host253\n"> text;
    text = {};
    *std::ranges::copy(std::string_view(name_of_host(own_host().number)), text.data()).out = '\n';
    return text.data();
}

// A version 4 UUID, with dashes for the boot id and without for the machine id.
Content read_id(int /*device*/, std::uint32_t with_dashes) {
    const Host host = own_host();
    std::uint64_t state = digest_of(name_of_host(host.number), std::uint64_t{host.fabric_digest} << 1 | with_dashes);
    thread_local std::array<char, 40> text;
    text = {};
    char* end = text.data();
    for (const char place : std::string_view("xxxxxxxx-xxxx-4xxx-8xxx-xxxxxxxxxxxx\n")) {
        state = digest_of("next", state ^ state >> 29);
        if (place != '-' || with_dashes != 0) *end++ = place == 'x' ? "0123456789abcdef"[state >> 60] : place;
    }
    return text.data();
}

constexpr std::array naming_files{
    Node{.path = "/etc/hostname", .read = read_name},
    Node{.path = "/etc/machine-id", .read = read_id},
    Node{.path = "/proc/sys/kernel/hostname", .read = read_name},
    Node{.path = "/proc/sys/kernel/random/boot_id", .read = read_id, .index = 1},
};

// As glibc does, it copies what fits.
int copy_own_name(char* out, std::size_t room) {
    const char* name = name_of_host(own_host().number);
    const std::size_t bytes = std::strlen(name) + 1;
    std::copy_n(name, std::min(bytes, room), out);
    return bytes <= room ? 0 : fail(ENAMETOOLONG);
}

}  // namespace

Host own_host() {
    // Relaxed: every thread finds the same, and nothing else is published with it.
    Host host = the_host.load(std::memory_order_relaxed);
    if (!host.is_known) the_host.store(host = read_host(), std::memory_order_relaxed);
    return host;
}

const char* name_of_host(std::uint8_t number) { return host_names[number].data(); }

std::span<const Node> identity_files() { return own_host() ? naming_files : std::span<const Node>(); }

// NOLINTBEGIN(readability-identifier-naming): the names are glibc's.
DEFINE(int, gethostname, (char* out, size_t n)) {
    return own_host() ? copy_own_name(out, n) : next_gethostname.call<int>(out, n);
}

DEFINE(int, __gethostname_chk, (char* out, size_t n, size_t room)) {
    return own_host() && n <= room ? copy_own_name(out, n) : next___gethostname_chk.call<int>(out, n, room);
}

DEFINE(int, uname, (utsname * out)) {
    const int result = next_uname.call<int>(out);
    if (result != 0 || !own_host()) return result;
    std::ranges::fill(out->nodename, '\0');
    return copy_own_name(&out->nodename[0], sizeof out->nodename);
}

// Where there is no /etc/hostid, glibc swaps the halves of the host's address.
DEFINE(long, gethostid, ()) {
    const Host host = own_host();
    return host ? static_cast<std::int32_t>(std::rotl(htonl(host.address(0)), 16)) : next_gethostid.call<long>();
}
// NOLINTEND(readability-identifier-naming)

}  // namespace anyverbs::abi::paths
