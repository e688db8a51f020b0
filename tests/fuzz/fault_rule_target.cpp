// The rules of --fault. A text is refused with a message, or gives rules that are within their limits.
#include <stdexcept>
#include <string>

#include "fuzz/target.hpp"
#include "settings/fault_rule.hpp"

namespace anyverbs::fuzz {
namespace {

using settings::FaultAction;
using settings::FaultRule;

void check(const FaultRule& rule) {
    insist(rule.share >= 0 && rule.share <= 1, "a share is at most the whole");
    insist(rule.until_ns == 0 || rule.until_ns > rule.from_ns, "a period ends after it starts");
    insist(rule.qp_number <= 0xffffff, "a queue pair number has 24 bits");
    insist(rule.is_timed() || !rule.calls.empty() || rule.operations != 0, "something can make a rule fire");
    if (rule.action == FaultAction::delay || rule.action == FaultAction::timeout)
        insist(rule.value != 0 && rule.value <= settings::longest_fault_delay_ns, "a delay is within its limits");
    if (rule.action == FaultAction::bandwidth || rule.action == FaultAction::fail)
        insist(rule.value != 0, "a rate or an errno is not zero");

    // Reports quote this text, and a user will paste it.
    const std::vector<FaultRule> again = settings::parse_fault_rules(rule.text);
    insist(again.size() == 1 && again[0].text == rule.text && again[0].action == rule.action &&
               again[0].value == rule.value && again[0].calls == rule.calls,
           "a rule's own text gives the same rule");
}

}  // namespace

void run(std::span<const std::uint8_t> input) {
    std::vector<FaultRule> rules;
    try {
        rules = settings::parse_fault_rules({reinterpret_cast<const char*>(input.data()), input.size()});
    } catch (const std::invalid_argument& refusal) {
        return insist(*refusal.what() != '\0', "a refusal has a message");
    }
    insist(!rules.empty() && rules.size() <= settings::max_fault_rules, "the count of rules is within its limits");
    for (const FaultRule& rule : rules) check(rule);
}

std::vector<Input> seeds() {
    std::vector<Input> all;
    for (const std::string_view text : {
             "fail=ENOMEM call=ibv_reg_mr|ibv_create_* nth=2nd",
             "status=RETRY_EXC_ERR op=send|IBV_WR_RDMA_WRITE|recv qp=0x1a2b every=3 after=10 times=2",
             "drop share=1.5%; duplicate share=0.25 device=any_0; reorder qp=2",
             "delay=250us from=1.5s until=2min, opcode=read|atomic|local|any",
             "bandwidth=10Gbit/s; bandwidth=100MiB/s",
             "port-down=5ms from=1s; port-up from=1h; kill nth=7",
             "reject call=rdma_listen; timeout=3s call=rdma_connect",
         }) {
        settings::parse_fault_rules(text);  // A seed that is refused would teach the fuzzer little.
        all.emplace_back(text.begin(), text.end());
    }
    return all;
}

}  // namespace anyverbs::fuzz
