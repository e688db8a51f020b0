#include "abi/rdmacm/retries.hpp"

#include "nic/base/explain.hpp"
#include "nic/inspect/probes.hpp"
#include "settings/settings.hpp"

namespace anyverbs::abi::rdmacm {

void explain_unless_retried(std::string_view line) noexcept {
    if (nic::explanation_level() == settings::Explain::failures) {
        nic::hold_explanation(nic::Probe::attempt, line);
    } else {
        nic::remark("{}", line);
    }
}

}  // namespace anyverbs::abi::rdmacm
