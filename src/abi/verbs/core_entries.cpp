#include "settings/core_entries.hpp"

#include <cstdlib>
#include <string_view>

#include "abi/entry.hpp"
#include "nic/assembly/nic.hpp"
#include "nic/base/topology_holder.hpp"
#include "nic/base/work_causes.hpp"
#include "nic/inspect/inspector.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;

namespace {

template <class Action>
int with_inspector(const char* call, Action action) noexcept {
    return returning_errno(call, [&] {
        nic::Inspector& inspector = nic::Inspector::obtain(nic::Nic::obtain().registry);
        const nic::Guard guard(inspector.core().control);
        action(inspector);
    });
}

settings::FaultRule one_rule(const char* text) {
    try {
        settings::Settings wanted = nic::Nic::obtain().core.settings;
        settings::apply(settings::option("--fault"), "a fault rule", text, wanted);
        check_together(wanted);
        if (wanted.faults.size() != 1)
            nic::refuse(EINVAL, "'{}' is {} rules. Set one at a time", text, wanted.faults.size());
        return wanted.faults.front();
    } catch (const std::invalid_argument& mistake) {
        throw nic::Refusal(EINVAL, mistake.what());
    }
}

nic::TopologyHolder& holder_for_command() {
    static nic::TopologyHolder holder;
    return holder;
}

}  // namespace

void abi::prepare_for(std::string_view call) {
    if ((call == "ibv_get_device_list" || call.starts_with("rdma_")) &&
        (std::getenv("ANYVERBS_FAULT") != nullptr || std::getenv("ANYVERBS_HOST") != nullptr))
        nic::Nic::obtain();
}

const char* anyverbs_last_cause() noexcept { return nic::take_last_cause(); }

const char* anyverbs_work_cause(std::uint32_t qp_num, const std::uint64_t* wr_id) noexcept {
    nic::recall_work_cause(qp_num, wr_id);
    return nic::take_last_cause();
}

int anyverbs_offer_all_profiles() noexcept { return nic::Nic::offer_all_profiles() ? 0 : EBUSY; }

int anyverbs_join_fabric(const char* name) noexcept {
    return returning_errno(__func__, [&] { nic::Nic::obtain().join_fabric(given(name, "name")); });
}

int anyverbs_add_fault(const char* rule, std::uint32_t* id) noexcept {
    return with_inspector(__func__, [&](nic::Inspector& inspector) {
        std::uint32_t& result = *given(id, "id");
        result = inspector.add_fault(one_rule(given(rule, "rule")));
    });
}

int anyverbs_remove_fault(std::uint32_t id) noexcept {
    return with_inspector(__func__, [&](nic::Inspector& inspector) { inspector.remove_fault(id); });
}

int anyverbs_count_fault(std::uint32_t id, std::uint64_t* times_fired) noexcept {
    return with_inspector(
        __func__, [&](nic::Inspector& inspector) { *given(times_fired, "times_fired") = inspector.times_fired(id); });
}

int anyverbs_hold_topology(const char* fabric, bool create, settings::HeldTopology* result) noexcept {
    return returning_errno(__func__, [&] {
        using enum nic::TopologyHolder::Outcome;
        constexpr std::uint64_t patience_ns = 10'000'000'000;
        nic::TopologyHolder& holder = holder_for_command();
        const auto outcome = holder.obtain(fabric, create, patience_ns);
        if (outcome == none) nic::refuse(ENOENT, "fabric {} has no simulated host and no rule", fabric);
        if (outcome == no_answer)
            nic::refuse(ETIMEDOUT, "the processes of fabric {} do not answer. Let a stopped one go on, or end it",
                        fabric);
        *result = {holder.topology(), holder.door().get(), holder.bell().get()};
    });
}

int anyverbs_hand_over_topology() noexcept {
    return returning_errno(__func__, [] { holder_for_command().hand_over(); });
}
