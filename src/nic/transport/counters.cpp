#include "nic/transport/counters.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <functional>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/system.hpp"

namespace anyverbs::nic {

Counters& Counters::operator+=(const Counters& other) noexcept {
    using Words = std::array<std::uint64_t, sizeof(Counters) / sizeof(std::uint64_t)>;
    auto sum = std::bit_cast<Words>(*this);
    std::ranges::transform(sum, std::bit_cast<Words>(other), sum.begin(), std::plus());
    return *this = std::bit_cast<Counters>(sum);
}

void Counters::report(const std::string& path) const noexcept {
    try {
        std::string program = program_invocation_short_name;
        std::replace_if(
            program.begin(), program.end(), [](char c) { return c < ' ' || c > '~' || c == '"' || c == '\\'; }, '?');
        const std::string line =
            fmt::format(R"({{"pid":{},"program":"{}","requests":{},"request_bytes":{},"receives":{},)"
                        R"("receive_bytes":{},"errors":{},"routes":{{"ring":{},"mapped":{},"cross_memory":{}}},)"
                        R"("wire":{{"sent":{},"received":{},"resent":{},"dropped":{{"malformed":{},"bad_icrc":{},)"
                        R"("not_allowed":{},"no_queue":{},"out_of_window":{},"overload":{}}}}}}})"
                        "\n",
                        getpid(), program, requests, request_bytes, receives, receive_bytes, errors, ring_bytes,
                        mapped_bytes, cross_memory_bytes, wire.sent, wire.received, wire.resent, wire.malformed,
                        wire.bad_icrc, wire.not_allowed, wire.no_queue, wire.out_of_window, wire.overload);
        const std::string what = "append counters to " + path;
        const auto file = Descriptor::checked(
            open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666), what.c_str());
        write_bytes(file.get(), line.data(), line.size());
    } catch (const std::exception& error) {
        warn("{}", error.what());
    }
}

}  // namespace anyverbs::nic
