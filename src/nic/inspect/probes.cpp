#include "nic/inspect/probes.hpp"

#include <cerrno>
#include <cstdint>
#include <string_view>

#include "nic/transport/core.hpp"
#include "nic/transport/qp_context.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::nic {
namespace {

using settings::has;
using Recovery = Setback::Recovery;

// A rejected connection is not: its call has succeeded, and each try makes new objects.
bool is_of_call(const Setback& setback) noexcept {
    return setback.call != nullptr && setback.recovery != Recovery::connection;
}

bool waits_for_traffic(const Setback& setback) noexcept { return setback.recovery >= Recovery::post; }

std::uint64_t count_of(const QpContext& queue_pair, Recovery recovery) noexcept {
    if (recovery == Recovery::post) return queue_pair.send_queue().posted();
    return recovery == Recovery::request ? queue_pair.traffic().requests : queue_pair.traffic().receives;
}

}  // namespace

std::optional<Setback> as_probe(const char* call, int code, bool over_limit) noexcept {
    // These ask whether the card can reach a GPU's memory, and are meant to fail.
    if (over_limit && (code == EBADF || code == ENODEV)) return Setback{.call = call};
    const bool creates = has(call, "_create_") || has(call, "_alloc_") || has(call, "_reg_mr");
    if (code == EOPNOTSUPP || code == ENOSYS)
        return Setback{.recovery = creates || has(call, "_modify_") ? Recovery::survey : Recovery::none, .call = call};
    if (code == EADDRINUSE || (code == EADDRNOTAVAIL && has(call, "_bind_")) || (over_limit && creates))
        return Setback{.recovery = Recovery::retry, .call = call};
    // Programs walk the ports and their tables until a call fails.
    if (code == EINVAL && (has(call, "_query_port") || has(call, "_query_gid") || has(call, "_query_pkey")))
        return Setback{.recovery = Recovery::survey, .call = call};
    if (code == EISCONN) return Setback{.call = call};
    return std::nullopt;
}

void note_success(const char* call) noexcept {
    if (!holds_any()) return;
    revise_held([call](const Setback& setback) {
        return is_of_call(setback) && std::string_view(setback.call) == call ? Fate::drop : Fate::keep;
    });
}

void excuse_probes() noexcept {
    revise_held([](const Setback& setback) { return is_of_call(setback) ? Fate::drop : Fate::keep; });
}

void note_connection() noexcept {
    revise_held(
        [](const Setback& setback) { return setback.recovery == Recovery::connection ? Fate::drop : Fate::keep; });
}

void end_surveys() noexcept {
    revise_held(
        [](const Setback& setback) { return setback.recovery == Recovery::survey ? Fate::excuse : Fate::keep; });
}

void review_setbacks(Core& core) noexcept {
    // Taking all the locks would disturb the threads that poll.
    bool needs_counts = false;
    revise_held([&](const Setback& setback) {
        needs_counts |= waits_for_traffic(setback);
        return Fate::keep;
    });
    if (needs_counts) {
        const Exclusive all(core);
        revise_held([&](const Setback& setback) {
            if (!waits_for_traffic(setback)) return Fate::keep;
            const QpContext* queue_pair = core.queues.find_qp(setback.qpn);
            const bool is_stuck = queue_pair != nullptr && queue_pair->state() != IBV_QPS_ERR &&
                                  count_of(*queue_pair, setback.recovery) == setback.count &&
                                  (setback.recovery != Recovery::post || queue_pair->send_queue().full());
            return is_stuck ? Fate::keep : Fate::excuse;
        });
    }
    print_overdue();
}

}  // namespace anyverbs::nic
