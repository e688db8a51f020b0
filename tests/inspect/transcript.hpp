// What a process with chosen settings writes.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <sstream>
#include <string>

#include "support/endpoint.hpp"

namespace anyverbs::test {

// A file in memory that a child writes and the test reads.
class Transcript {
public:
    void take_stderr() const { dup2(file_.get(), STDERR_FILENO); }
    [[nodiscard]] std::string path() const { return "/proc/self/fd/" + std::to_string(file_.get()); }
    [[nodiscard]] std::string text() const {
        std::ostringstream all;
        all << std::ifstream(path()).rdbuf();
        return all.str();
    }

private:
    Descriptor file_{memfd_create("transcript", 0)};
};

// Sets ANYVERBS_* variables for the processes that are started while it lives.
class Settings {
public:
    Settings(std::initializer_list<std::pair<const char*, std::string>> values) {
        for (const auto& [name, value] : values) {
            const std::string variable = std::string("ANYVERBS_") + name;
            const char* before = std::getenv(variable.c_str());
            before_.emplace_back(variable, before != nullptr ? before : "");
            setenv(variable.c_str(), value.c_str(), 1);
        }
    }
    Settings(const Settings&) = delete;
    Settings& operator=(const Settings&) = delete;
    ~Settings() {
        for (const auto& [variable, value] : before_) setenv(variable.c_str(), value.c_str(), 1);
    }

private:
    std::vector<std::pair<std::string, std::string>> before_;
};

inline std::string stderr_of(const std::function<void()>& part) {
    const Transcript transcript;
    in_a_process([&] {
        transcript.take_stderr();
        part();
    });
    return transcript.text();
}

inline std::size_t count_in(const std::string& text, const std::string& words) {
    std::size_t count = 0;
    for (std::size_t at = text.find(words); at != std::string::npos; at = text.find(words, at + 1)) ++count;
    return count;
}

inline testing::AssertionResult says(const std::string& text, const std::string& words) {
    return testing::AssertionResult(count_in(text, words) != 0) << '"' << words << "\" in:\n" << text;
}

}  // namespace anyverbs::test
