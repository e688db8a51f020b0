#include "settings/core_entries.hpp"

#include "abi/entry.hpp"
#include "nic/engine.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;

const char* anyverbs_last_cause() noexcept { return nic::take_last_cause(); }

int anyverbs_offer_all_profiles() noexcept { return nic::Engine::offer_all_profiles() ? 0 : EBUSY; }

int anyverbs_join_fabric(const char* name) noexcept {
    return returning_errno(__func__, [&] { nic::Engine::obtain().join_fabric(given(name, "name")); });
}
