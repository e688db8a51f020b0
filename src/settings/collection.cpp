#include "settings/collection.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <utility>

#include "settings/lists.hpp"
#include "settings/quantities.hpp"
#include "settings/settings.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::settings {
namespace {

std::string members(std::initializer_list<std::pair<const char*, std::uint64_t>> numbers) {
    std::string text;
    for (const auto& [key, number] : numbers)
        text.append(text.empty() ? "\"" : ",\"").append(key).append("\":").append(std::to_string(number));
    return text;
}

std::string traffic_members(const Counts& counts) {
    const Flow requests = counts.requests();
    const Flow receives = counts.receives();
    const Flow served = counts.served();
    return members({{"requests", requests.messages},
                    {"request_bytes", requests.bytes},
                    {"receives", receives.messages},
                    {"receive_bytes", receives.bytes},
                    {"errors", counts.errors},
                    {"served", served.messages},
                    {"served_bytes", served.bytes}});
}

std::string link_members(const Counts& counts) {
    const WireCounts& wire = counts.wire;
    return members({{"raw_requests", counts.raw_requests}}) + R"(,"routes":{)" +
           members({{"ring", counts.ring_bytes},
                    {"mapped", counts.mapped_bytes},
                    {"cross_memory", counts.cross_memory_bytes}}) +
           R"(},"wire":{)" + members({{"sent", wire.sent}, {"received", wire.received}, {"resent", wire.resent}}) +
           R"(,"dropped":{)" +
           members({{"malformed", wire.malformed},
                    {"bad_icrc", wire.bad_icrc},
                    {"not_allowed", wire.not_allowed},
                    {"no_queue", wire.no_queue},
                    {"out_of_window", wire.out_of_window},
                    {"overload", wire.overload}}) +
           "}}";
}

}  // namespace

std::uint64_t digest_of_output(std::string_view path) noexcept {
    std::uint64_t digest = 0;
    for (const unsigned char letter : path) digest = (digest ^ letter) * 0x100000001b3;
    return digest;
}

// ID.DIGEST,ID.DIGEST...
std::vector<CollectorName> collectors_in_environment() {
    std::vector<CollectorName> collectors;
    const char* list = std::getenv(collectors_variable);
    for_each_item(list != nullptr ? list : "", ',', [&](std::string_view item) {
        CollectorName name{};
        const char* end = item.data() + item.size();
        const char* dot = std::from_chars(item.data(), end, name.id).ptr;
        if (name.id != 0 && dot != end && std::from_chars(dot + 1, end, name.output).ec == std::errc{})
            collectors.push_back(name);
    });
    return collectors;
}

std::string list_of(const std::vector<CollectorName>& collectors) {
    std::string list;
    for (const auto& [id, output] : collectors)
        list.append(list.empty() ? "" : ",").append(std::to_string(id)).append(".").append(std::to_string(output));
    return list;
}

SiteName site_name(std::string_view site) noexcept {
    SiteName name{};
    site.copy(name.data(), name.size());
    return name;
}

std::uint64_t parse_required_traffic(std::string_view text) {
    const std::string word = folded(trimmed(text));
    if (word == "true" || word == "yes" || word == "on") return 1;
    if (word == "false" || word == "no" || word == "off") return 0;
    return parse_size(trimmed(text));
}

std::string counters_line(const Identity& process, const Counts& own, const Counts& total, std::uint64_t processes) {
    std::string program(process.program.data(), strnlen(process.program.data(), process.program.size()));
    std::ranges::replace_if(
        program, [](char c) { return c < ' ' || c > '~' || c == '"' || c == '\\'; }, '?');
    const std::string host = process.host < 0 ? "" : R"("host":")" + host_name(process.host) + R"(",)";
    return R"({"pid":)" + std::to_string(process.pid) + R"(,"program":")" + program + R"(",)" + host +
           traffic_members(own) + "," + link_members(own) + R"(,"total":{)" + members({{"processes", processes}}) +
           "," + traffic_members(total) + "}}\n";
}

}  // namespace anyverbs::settings
