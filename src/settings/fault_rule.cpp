#include "settings/fault_rule.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <stdexcept>

#include "settings/fault_names.hpp"
#include "settings/lists.hpp"
#include "settings/quantities.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::settings {
namespace {

using enum FaultAction;

constexpr std::string_view separators = " \t\r\n,";
constexpr std::uint64_t default_timeout_ns = 1'000'000'000;

// In the order of FaultAction.
constexpr std::array<std::string_view, 15> action_names{"fail",      "status",    "drop",      "duplicate", "delay",
                                                        "reorder",   "bandwidth", "port-down", "port-up",   "kill",
                                                        "host-down", "reject",    "timeout",   "partition", "latency"};

[[noreturn]] void mistake(const std::string& remedy) { throw std::invalid_argument(remedy); }

std::uint64_t count_in(std::string_view text) {
    const bool digits = text.find_first_not_of("0123456789") == std::string_view::npos && text.size() < 20;
    if (!digits || parse_whole_number(text) == 0) mistake("use a whole number from 1, of at most 19 digits.");
    return parse_whole_number(text);
}

std::uint64_t ordinal_in(std::string_view text) {
    const std::string word = folded(text);
    const bool suffixed = word.ends_with("st") || word.ends_with("nd") || word.ends_with("rd") || word.ends_with("th");
    return count_in(suffixed && text.size() > 2 ? text.substr(0, text.size() - 2) : text);
}

std::uint64_t delay_in(std::string_view text) {
    const std::uint64_t delay = parse_duration(text);
    if (delay == 0 || delay > longest_fault_delay_ns) mistake("use a time above 0, and up to 10min.");
    return delay;
}

void select_calls(std::string_view text, FaultRule& rule) {
    for_each_item(text, '|', [&](std::string_view pattern) {
        for (const std::string_view call : calls_matching(pattern)) rule.calls.push_back(call);
    });
}

void select_operations(std::string_view text, FaultRule& rule) {
    const std::map<std::string, std::uint8_t> known{{"send", fault_op::send},       {"write", fault_op::write},
                                                    {"read", fault_op::read},       {"atomic", fault_op::atomic},
                                                    {"local", fault_op::local},     {"recv", fault_op::receive},
                                                    {"receive", fault_op::receive}, {"any", fault_op::of_send_queue}};
    for_each_item(text, '|', [&](std::string_view typed) {
        std::string name = folded(typed);
        for (const std::string_view prefix : {"ibv-wr-", "rdma-"}) {
            if (name.starts_with(prefix)) name.erase(0, prefix.size());
        }
        if (!known.contains(name)) {
            mistake("use send, write, read, atomic, local, recv or any, joined by '|'." +
                    suggestion(name, {"send", "write", "read", "atomic", "local", "recv"}));
        }
        rule.operations |= known.at(name);
    });
}

// Real numbers are above 255, and differ from run to run.
void select_queue_pair(std::string_view text, FaultRule& rule) {
    try {
        if (!folded(text).starts_with("0x")) {
            rule.qp_ordinal = ordinal_in(text);
            return;
        }
        rule.qp_number = parse_whole_number(text);
    } catch (const std::invalid_argument&) {  // One remedy serves all mistakes.
    }
    if (rule.qp_number - 1 >= 0xffffff)
        mistake("use 2 for the second queue pair that the process creates, or a 24-bit number such as 0x1a2b.");
}

HostSet hosts_in(std::string_view text) {
    HostSet hosts;
    for_each_item(text, '|', [&](std::string_view range) {
        const std::size_t dash = range.find('-');
        const auto first = host_named(range.substr(0, dash));
        const auto last = dash == std::string_view::npos ? first : host_named(range.substr(dash + 1));
        if (!first || !last || *last < *first)
            mistake("use hosts from 0 to " + std::to_string(max_hosts - 1) + ", as in 1, host1, 0|2 or 0-3.");
        for (unsigned host = *first; host <= *last; ++host) hosts.set(host);
    });
    return hosts;
}

struct Selector {
    std::string_view name;
    void (*parse)(std::string_view text, FaultRule& rule);
};

constexpr std::array<Selector, 13> selectors{{
    {"call", select_calls},
    {"op", select_operations},
    {"host", [](std::string_view text, FaultRule& rule) { rule.hosts = hosts_in(text); }},
    {"peer", [](std::string_view text, FaultRule& rule) { rule.peers = hosts_in(text); }},
    {"device", [](std::string_view text, FaultRule& rule) { rule.device = text; }},
    {"qp", select_queue_pair},
    {"nth", [](std::string_view text, FaultRule& rule) { rule.nth = ordinal_in(text); }},
    {"every", [](std::string_view text, FaultRule& rule) { rule.every = ordinal_in(text); }},
    {"after",
     [](std::string_view text, FaultRule& rule) {
         if (text.find_first_not_of("0123456789") != std::string_view::npos)
             mistake("after= takes a count. For a time, use from=.");
         rule.after = text == "0" ? 0 : count_in(text);
     }},
    {"times", [](std::string_view text, FaultRule& rule) { rule.times = count_in(text); }},
    {"share", [](std::string_view text, FaultRule& rule) { rule.share = parse_share(text); }},
    {"from", [](std::string_view text, FaultRule& rule) { rule.from_ns = parse_duration(text); }},
    {"until",
     [](std::string_view text, FaultRule& rule) { rule.until_ns = std::max<std::uint64_t>(parse_duration(text), 1); }},
}};

void parse_action(std::string_view value, bool has_value, FaultRule& rule) {
    const auto needed = [&](const char* example) {
        if (value.empty()) mistake(std::string("it needs a value, as in ") + example + ".");
        return value;
    };
    switch (rule.action) {
        case fail: rule.value = static_cast<std::uint64_t>(errno_named(needed("fail=ENOMEM"))); break;
        case status: rule.value = static_cast<std::uint64_t>(status_named(needed("status=RETRY_EXC_ERR"))); break;
        case delay: rule.value = delay_in(needed("delay=5ms")); break;
        case latency: rule.value = delay_in(needed("latency=1ms")); break;
        case bandwidth: rule.value = parse_rate(needed("bandwidth=100MB/s")); break;
        case port_down: rule.value = has_value ? delay_in(value) : 0; break;
        case timeout: rule.value = has_value ? delay_in(value) : default_timeout_ns; break;
        case partition:
        case host_down:
            if (has_value) mistake("it takes no value. To choose where and when, add host= or from=.");
            break;
        default:
            if (has_value) mistake("it takes no value. To choose when, add nth=, every=, share= or from=.");
    }
}

class Parser {
public:
    explicit Parser(std::string_view text) : text_(text) { rule_.text = text; }

    FaultRule parse() {
        try {
            for (std::size_t start = 0; start < text_.size(); start = text_.find_first_not_of(separators, start)) {
                place_ = text_.substr(start, text_.find_first_of(separators, start) - start);
                start += place_.size();
                parse_word(place_);
            }
            check_whole();
            return rule_;
        } catch (const std::invalid_argument& remedy) {
            std::string shown(text_);
            std::ranges::replace_if(
                shown, [](unsigned char letter) { return letter < ' ' || letter == 127; }, ' ');
            const auto column = static_cast<std::size_t>(place_.data() - text_.data());
            mistake(remedy.what() + ("\n    " + shown) + "\n    " + std::string(column, ' ') +
                    std::string(std::max<std::size_t>(place_.size(), 1), '^'));
        }
    }

private:
    void parse_word(std::string_view word) {
        const std::size_t equals = word.find('=');
        const bool has_value = equals != std::string_view::npos;
        const std::string name = folded(word.substr(0, equals));
        const std::string_view value = has_value ? word.substr(equals + 1) : "";
        const auto* action = std::ranges::find(action_names, name);
        const auto* selector = std::ranges::find(selectors, name == "opcode" ? "op" : name, &Selector::name);
        if (action == action_names.end() && selector == selectors.end()) refuse_name(word.substr(0, equals));
        if (!words_.emplace(action != action_names.end() ? "" : selector->name, word).second)
            mistake(action != action_names.end() ? "a rule has one action. Repeat --fault for more."
                                                 : "it is given twice.");
        if (!value.empty()) place_ = value;
        if (action != action_names.end()) {
            rule_.action = static_cast<FaultAction>(action - action_names.begin());
            return parse_action(value, has_value, rule_);
        }
        if (value.empty()) mistake("it needs a value after '=', with no space.");
        selector->parse(value, rule_);
    }

    [[noreturn]] void refuse_name(std::string_view name) {
        place_ = name;
        std::vector<std::string> names(action_names.begin(), action_names.end());
        for (const Selector& selector : selectors) names.emplace_back(selector.name);
        const std::string word = folded(name);
        if (word.ends_with('%')) mistake("a share is written share=" + word + ".");
        if (words_.contains("op") &&
            (word == "send" || word == "write" || word == "read" || word == "atomic" || word == "recv"))
            mistake("join operations with '|', as in op=send|write.");
        if (host_named(word) && (words_.contains("host") || words_.contains("peer")))
            mistake("join hosts with '|', as in host=0|2, or give a range, as in host=0-3.");
        const std::string hint = suggestion(name, names);
        mistake("that is no action and no selector." + (hint.empty() ? " " + vocabulary() : hint));
    }

    static std::string vocabulary() {
        std::string text = "Actions:";
        for (const std::string_view name : action_names) text.append(" ").append(name);
        text += ". Selectors:";
        for (const Selector& selector : selectors) text.append(" ").append(selector.name).append("=");
        return text;
    }

    // The action is under "".
    void forbid(std::string_view selector, bool applies, const char* remedy) {
        if (!applies || !words_.contains(selector)) return;
        place_ = words_.at(selector);
        mistake(remedy);
    }

    void check_whole() {
        place_ = text_;
        if (!words_.contains("")) mistake("the rule has no action. " + vocabulary());
        const FaultAction action = rule_.action;
        const bool counts = std::ranges::any_of(std::array{"qp", "nth", "every", "after", "times", "share"},
                                                [&](const char* name) { return words_.contains(name); });
        const bool on_ids = !rule_.calls.empty() && std::ranges::all_of(rule_.calls, [](std::string_view call) {
            return call.starts_with("rdma_");
        });
        forbid("until", rule_.until_ns <= rule_.from_ns, "it must be later than from=.");
        for (const char* name : {"every", "times"})
            forbid(name, rule_.nth != 0, "nth= chooses one, and cannot go with it.");
        forbid("op", !rule_.calls.empty() || action == fail,
               "it selects work requests, and cannot go with call= or fail=.");
        forbid("qp", on_ids, "the rdma_* calls name no queue pair.");
        if (rule_.concerns_network()) return check_network();
        forbid("peer",
               !rule_.calls.empty() || action == reject || action == timeout || rule_.concerns_device() ||
                   (rule_.operations & fault_op::receive) != 0,
               "it selects the requests that go to those hosts, and cannot go with this. To cut two hosts off from "
               "each other, use partition.");
        forbid("device", action == host_down && !counts && rule_.is_timed(),
               "a whole host goes down. For one device, use port-down.");
        forbid("until", action == host_down && !counts && rule_.is_timed(),
               "a host stays down until the rule is lifted.");
        if (action == reject || action == timeout) return check_connection();
        forbid("device", on_ids, "the rdma_* calls name no device.");
        forbid("", action == fail && rule_.calls.empty(), "say which call fails, as in call=ibv_reg_mr or call=*.");
        forbid("call", action != fail && !rule_.concerns_device(),
               "this action is for work requests. Select them with op=.");
        forbid("op", action != status && (rule_.operations & fault_op::receive) != 0,
               "only status= applies to receives.");
        forbid("until", rule_.is_timed() && !counts, "to bring the port back, use port-down=TIME or a port-up rule.");
        if (rule_.calls.empty() && rule_.operations == 0 && (counts || !rule_.concerns_device()))
            rule_.operations = fault_op::of_send_queue;
    }

    void check_network() {
        for (const char* name : {"call", "op", "qp", "nth", "every", "after", "times", "share"})
            forbid(name, true,
                   "this action is for all packets. Select them with host=, peer=, device=, from= and until=.");
        forbid("", rule_.action == partition && rule_.hosts.none() && rule_.peers.none(),
               "say which hosts are cut off, as in host=1, or host=0 peer=2.");
        forbid("peer", rule_.hosts.count() == 1 && rule_.hosts == rule_.peers, "it must name another host than host=.");
    }

    void check_connection() {
        for (const char* name : {"op", "qp"}) forbid(name, true, "it does not apply to connections.");
        if (rule_.calls.empty()) rule_.calls = calls_matching("rdma_connect");
        const auto fits = [&](std::string_view call) {
            return call == "rdma_connect" || (call == "rdma_listen" && rule_.action == reject);
        };
        forbid("call", !std::ranges::all_of(rule_.calls, fits),
               "use call=rdma_connect, or for reject, call=rdma_listen for the requests that come in.");
    }

    std::string_view text_;
    std::string_view place_;  // What a mistake is blamed on.
    std::map<std::string_view, std::string_view> words_;
    FaultRule rule_;
};

}  // namespace

std::vector<FaultRule> parse_fault_rules(std::string_view text) {
    std::vector<FaultRule> rules;
    for_each_item(text, ';', [&](std::string_view rule) {
        if (rule.find_first_not_of(separators) == std::string_view::npos) return;
        rule = rule.substr(0, rule.find_last_not_of(separators) + 1).substr(rule.find_first_not_of(separators));
        if (rules.size() == max_fault_rules) mistake("use at most " + std::to_string(max_fault_rules) + " rules.");
        rules.push_back(Parser(rule).parse());
    });
    if (rules.empty()) mistake("give a rule, such as 'drop share=1%' or 'fail=ENOMEM call=ibv_reg_mr nth=2'.");
    return rules;
}

std::optional<FaultRule> shared_form(const FaultRule& rule, std::uint8_t host) {
    if (rule.hosts.any() || rule.concerns_network()) return rule;
    if (!rule.concerns_device()) return std::nullopt;
    return Parser(rule.text + " host=" + std::to_string(host)).parse();
}

std::string_view canonical_call(std::string_view call) noexcept {
    return call.ends_with("_ex") ? call.substr(0, call.size() - 3) : call;
}

std::string never_fired(const FaultRule& rule) {
    const char* hint = rule.action == duplicate ? " Only UD can show a duplicate."
                       : rule.action == reorder ? " Only UD and SRD can be reordered."
                                                : "";
    return "the fault rule '" + rule.text + "' never fired." + hint;
}

}  // namespace anyverbs::settings
