// Flags by their names.
#include <fmt/core.h>

#include "anyverbs/vendors/mlx5.hpp"
#include "anyverbs/verbs/memory.hpp"

namespace anyverbs {
namespace {

template <class Enum>
std::string names_in(Enum flags, std::initializer_list<std::pair<Enum, const char*>> names) {
    auto left = static_cast<std::uint64_t>(flags);
    std::string text;
    for (const auto& [flag, name] : names) {
        if (!has(flags, flag)) continue;
        text.append("|").append(name);
        left &= ~static_cast<std::uint64_t>(flag);
    }
    if (left != 0) text += fmt::format("|{:#x}", left);
    return text.empty() ? "none" : text.substr(1);
}

#define ANYVERBS_NAMED(flag) \
    { flag, #flag }

}  // namespace

std::string to_string(Access access) {
    using enum Access;
    return names_in(access, {ANYVERBS_NAMED(local_write), ANYVERBS_NAMED(remote_write), ANYVERBS_NAMED(remote_read),
                             ANYVERBS_NAMED(remote_atomic), ANYVERBS_NAMED(bind_windows), ANYVERBS_NAMED(on_demand),
                             ANYVERBS_NAMED(relaxed_ordering)});
}

std::string mlx5::to_string(CreateFlags flags) {
    using enum CreateFlags;
    return names_in(flags, {ANYVERBS_NAMED(tunnel_offloads), ANYVERBS_NAMED(allow_self_loopback_unicast),
                            ANYVERBS_NAMED(allow_self_loopback_multicast), ANYVERBS_NAMED(disable_scatter_to_cqe),
                            ANYVERBS_NAMED(allow_scatter_to_cqe), ANYVERBS_NAMED(packet_based_credits),
                            ANYVERBS_NAMED(signature_pipelining), ANYVERBS_NAMED(out_of_order_placement)});
}

std::string mlx5::to_string(SendOps operations) {
    using enum SendOps;
    return names_in(operations, {ANYVERBS_NAMED(interleaved_layout), ANYVERBS_NAMED(list_layout),
                                 ANYVERBS_NAMED(configure_key), ANYVERBS_NAMED(raw_wqe), ANYVERBS_NAMED(memcpy)});
}

}  // namespace anyverbs
