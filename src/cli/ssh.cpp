// `anyverbs ssh`: takes what launchers give ssh, and runs the command on a simulated host.
#include <arpa/inet.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cli/commands.hpp"
#include "cli/hosts.hpp"
#include "settings/settings.hpp"
#include "settings/spelling.hpp"

namespace anyverbs::cli {
namespace {

constexpr const char* usage = "anyverbs ssh [OPTION...] HOST [COMMAND...]";

// ssh's own options mean nothing here. These are the letters that take a value.
bool takes_next_word(std::string_view word) { return word.find_first_of("BbcDEeFIiJLlmOoPpQRSWw") == word.size() - 1; }

void take_own_option(std::string_view word, std::span<char*>& rest) {
    const std::string name = settings::folded(word.substr(0, word.find('=')));
    if (std::ranges::count(ssh_options, name) == 0)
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

// Launchers' files name hosts by their addresses too.
std::string name_for(const std::string& host) {
    const char* own = std::getenv("ANYVERBS_HOST");
    if (own != nullptr && (host == "localhost" || host == "127.0.0.1")) return own;
    in_addr address{};
    const auto place =
        inet_pton(AF_INET, host.c_str(), &address) == 1 ? settings::place_at(ntohl(address.s_addr)) : std::nullopt;
    return place ? settings::host_name(place->host) : host;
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
            host = name_for(std::string(word.substr(word.rfind('@') + 1)));
        } else if (word == "-n") {
            dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
        } else if (takes_next_word(word) && !words.empty()) {
            words = words.subspan(1);
        }
    }
    if (host.empty()) throw std::invalid_argument(std::string("name a host: ") + usage);
    settings::Settings checked;
    settings::apply(settings::option("--host"), "the host", host, checked);
    note_departure(checked.host.value_or(0));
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
