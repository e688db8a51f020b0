// `anyverbs ssh`: takes what launchers give ssh, and runs the command on a simulated host.
#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cli/commands.hpp"
#include "settings/settings.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::cli {
namespace {

constexpr const char* usage = "anyverbs ssh [OPTION...] HOST [COMMAND...]";

// ssh's own options mean nothing here. These are the letters that take a value.
bool takes_next_word(std::string_view word) { return word.find_first_of("BbcDEeFIiJLlmOoPpQRSWw") == word.size() - 1; }

void take_own_option(std::string_view word, std::span<char*>& rest) {
    const std::string name = settings::folded(word.substr(0, word.find('=')));
    if (name != "--fabric" && name != "--nic" && name != "--link")
        throw std::invalid_argument("ssh has --fabric, --nic and --link, and no " + name +
                                    ". Give the rest to the `anyverbs run` that starts the launcher.");
    std::string value(word.substr(std::min(name.size() + 1, word.size())));
    if (name.size() == word.size()) {
        if (rest.empty()) throw std::invalid_argument(name + " needs a value.");
        value = rest.front();
        rest = rest.subspan(1);
    }
    settings::Settings checked;
    settings::apply(settings::option(name), name, value, checked);
    setenv(settings::option(name).variable, value.c_str(), 1);
}

}  // namespace

int ssh(std::span<char*> words) {
    std::string host;
    while (!words.empty() && (host.empty() || *words.front() == '-')) {
        const std::string_view word = words.front();
        words = words.subspan(1);
        if (word == "--") {
            if (!host.empty()) break;
        } else if (word.starts_with("--")) {
            take_own_option(word, words);
        } else if (!word.starts_with('-')) {
            host = word.substr(word.rfind('@') + 1);
        } else if (takes_next_word(word) && !words.empty()) {
            words = words.subspan(1);
        }
    }
    if (host.empty()) throw std::invalid_argument(std::string("name a host: ") + usage);
    settings::Settings checked;
    settings::apply(settings::option("--host"), "the host", host, checked);
    setenv("ANYVERBS_HOST", host.c_str(), 1);

    // As for ssh, the words are joined, and a shell splits them again.
    std::string line;
    for (const char* word : words) line.append(line.empty() ? "" : " ").append(word);
    const char* login_shell = std::getenv("SHELL");
    std::string shell = words.empty() && login_shell != nullptr ? login_shell : "/bin/sh";
    std::string flag = "-c";
    const std::vector<char*> command{shell.data(), words.empty() ? nullptr : flag.data(), line.data(), nullptr};
    return run(settings::from_environment(), {.is_remote_shell = true}, command.data());
}

}  // namespace anyverbs::cli
