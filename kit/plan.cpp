#include "kit/plan.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

namespace anyverbs::kit {
namespace {

// How to run a program on a subject.
class Setting {
public:
    Setting(const Card& card, bool is_real) : card_(card), is_real_(is_real) {}

    [[nodiscard]] bool is(std::string_view profile) const { return card_.profile == profile; }
    [[nodiscard]] bool is_real() const { return is_real_; }

    // For programs that open the device that they are given.
    [[nodiscard]] Command launch(Words words) const {
        if (is_real_) return as_it_is(std::move(words));
        words.insert(words.begin(), {"bin/anyverbs", "run", "--nic", card_.profile, "--"});
        return {words, fabric()};
    }

    // For those that turn to the software NIC for a kind of device that they lack.
    [[nodiscard]] Command as_it_is(Words words, const Words& more = {}) const {
        Words variables = is_real_ ? Words{"TEST_DEVICE=" + card_.name, "TEST_DEVICE_KIND=" + card_.profile} : fabric();
        variables.emplace_back(is_real_ ? "ANYVERBS_BACKEND=hardware" : "ANYVERBS_BACKEND=software");
        variables.insert(variables.end(), more.begin(), more.end());
        return {std::move(words), variables};
    }

    [[nodiscard]] Words naming_the_device(Words words) const {
        if (is_real_) words.push_back(card_.name);
        return words;
    }

private:
    [[nodiscard]] Words fabric() const {
        Words variables{fmt::format("ANYVERBS_FABRIC=kit-{}-{}-{}", getpid(), card_.profile, card_.link)};
        if (!is("efa")) variables.push_back("ANYVERBS_LINK=" + card_.link);
        return variables;
    }

    const Card& card_;
    bool is_real_;
};

std::string triggered_filter(const Setting& on) { return on.is("efa") ? "Efa.*" : "-Efa.*"; }

void add_gpu_work(Subject& subject, const Setting& on) {
    if (!on.is("efa")) {
        subject.suites.push_back({"gpu-memory", on.launch({"tests/gpu-tests"}), "*"});
        subject.benchmarks.push_back({"gpu-writes", on.launch(on.naming_the_device({"tests/gpu-writes"}))});
    }
    if (on.is("generic")) return;
    subject.suites.push_back({"gpu-api", on.launch({"tests/gpu-api-tests"}), "*"});
    if (!std::filesystem::exists("tests/kernels.so")) return;  // The kit was made without nvcc.
    const Words on_gpu{"TEST_STREAM=gpu", "TEST_KERNELS=tests/kernels.so"};
    subject.suites.push_back({"gpu-triggered", on.as_it_is({"tests/triggered-tests"}, on_gpu), triggered_filter(on)});
    // These two look for a device by its name.
    if (!on.is("mlx5") || (on.is_real() && !subject.name.starts_with("mlx5"))) return;
    subject.benchmarks.push_back({"halo-exchange", on.as_it_is({"tests/halo-exchange-cuda"})});
    for (const Words& arguments :
         {Words{"ping-pong"}, Words{"ping-pong", "cpu_driven=1"}, Words{"loopback"}, Words{"poll"}}) {
        Benchmark benchmark{"triggered", on.as_it_is({"tests/triggered-cuda"})};
        for (const std::string& argument : arguments) {
            benchmark.name += " " + argument;
            benchmark.command.words.push_back(argument);
        }
        subject.benchmarks.push_back(benchmark);
    }
}

// EFA has neither connected queue pairs nor the connection manager, on which the verbs suite and most of the API's
// stand.
void add_device_work(Subject& subject, const Setting& on) {
    subject.suites.push_back({"endpoint", on.launch({"tests/endpoint-tests"}), on.is("generic") ? "Datagram*" : "*"});
    if (on.is("efa")) {
        subject.suites.push_back(
            {"api", on.launch({"tests/api-tests"}), "Connections.*:Transfers.*:Regions.*:Tensors.*"});
        // Those left out change the settings of the software NIC.
        subject.suites.push_back(
            {"efa", on.launch({"tests/efa-tests"}), "-Profiles.*:Reordering.*:*.OneGid*:*OnEachDevice"});
    } else {
        subject.suites.push_back({"api", on.launch({"tests/api-tests"}), "-Software*"});
        subject.suites.push_back({"verbs", on.launch({"tests/verbs-tests"}), "*"});
    }
    if (!on.is("generic"))
        subject.suites.push_back({"triggered", on.as_it_is({"tests/triggered-tests"}), triggered_filter(on)});
    if (on.is("mlx5")) subject.suites.push_back({"mlx5", on.launch({"tests/mlx5-tests"}), "*"});
}

std::string name_of_profile(const Card& card) {
    return card.profile == "efa" ? "profile efa" : fmt::format("profile {} on {}", card.profile, card.link);
}

}  // namespace

// The GPU comes first, should time run out, and meets only the first card of each kind.
Plan make_plan(const std::vector<Card>& cards, bool has_gpu) {
    Plan plan;
    const auto add = [&](const Card& card, const Subject* imitation, bool with_gpu, bool with_device) {
        Subject& subject = plan.emplace_back(Subject{imitation ? card.name : name_of_profile(card), imitation});
        const Setting on(card, imitation != nullptr);
        if (with_gpu) add_gpu_work(subject, on);
        if (with_device) add_device_work(subject, on);
        return &subject;
    };
    const auto find_profile = [&](const Card& card) -> const Subject* {
        const auto found = std::ranges::find(plan, name_of_profile(card), &Subject::name);
        return found != plan.end() ? &*found : nullptr;
    };
    for (const Card& card : cards) {
        if (!card.is_active) continue;
        const Subject* known = find_profile(card);
        add(card, known ? known : add(card, nullptr, has_gpu, true), has_gpu && !known, true);
    }
    for (const char* profile : {"mlx5", "efa", "generic"}) {
        const Card imagined{.name = "", .profile = profile, .link = "infiniband", .description = ""};
        if (has_gpu && !find_profile(imagined)) add(imagined, nullptr, true, false);
        // With nothing to compare, it still shows whether the software NIC works on this machine.
        if (plan.empty() && imagined.profile == "generic") add(imagined, nullptr, false, true);
    }
    return plan;
}

}  // namespace anyverbs::kit
