#include "nic/inspect/check/printer.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "nic/base/system.hpp"
#include "nic/base/threads.hpp"
#include "nic/inspect/check/findings.hpp"
#include "nic/inspect/check/symbols.hpp"

namespace anyverbs::nic::check {
namespace {

// The length of the well-formed UTF-8 sequence, of more than one byte, that the text starts with. Otherwise zero.
std::size_t sequence_at(std::string_view text) noexcept {
    const auto byte = [&](std::size_t i) { return i < text.size() ? static_cast<unsigned char>(text[i]) : 0U; };
    const unsigned lead = byte(0);
    const std::size_t length = lead < 0xc2 || lead > 0xf4 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    const unsigned least = lead == 0xe0 || lead == 0xc2 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;  // Nor C1 controls.
    const unsigned most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    if (byte(1) < least || byte(1) > most) return 0;
    for (std::size_t i = 2; i < length; ++i) {
        if (byte(i) >> 6 != 2) return 0;
    }
    return length;
}

// Names come from files that anyone may have made. This keeps them harmless in a terminal, and in a JSON string.
std::string escaped(std::string_view text) {
    std::string result;
    while (!text.empty()) {
        const auto letter = static_cast<unsigned char>(text.front());
        const std::size_t length = sequence_at(text);
        if (length != 0) {
            result += text.substr(0, length);
        } else if (letter < ' ' || letter > '~') {
            result += fmt::format("\\u{:04x}", letter);
        } else {
            result.append(letter == '"' || letter == '\\' ? 1 : 0, '\\').push_back(text.front());
        }
        text.remove_prefix(std::max<std::size_t>(length, 1));
    }
    return result;
}

std::string as_text(const Frame& frame, std::size_t depth) {
    const std::string place = frame.file.empty() ? fmt::format("{}+{:#x}", escaped(frame.module), frame.offset)
                                                 : fmt::format("{}:{}", escaped(frame.file), frame.line);
    return fmt::format("    #{} {}{}{}\n", depth, escaped(frame.function), frame.function.empty() ? "" : " at ", place);
}

std::string as_json(const Frame& frame) {
    return fmt::format(R"({{"function":"{}","file":"{}","line":{},"module":"{}","offset":{}}})",
                       escaped(frame.function), escaped(frame.file), frame.line, escaped(frame.module), frame.offset);
}

const char* comma_after(const std::string& json) noexcept { return json.back() == '[' ? "" : ","; }

}  // namespace

Printer::Printer(std::string report) : report_(std::move(report)) {
    static Printer* const self = this;
    static constexpr auto unlock = [] {
        self->queueing_.unlock();
        self->printing_.unlock();
    };
    pthread_atfork(
        [] {
            self->printing_.lock();
            self->queueing_.lock();
        },
        unlock,
        [] {
            self->queued_.clear();
            self->is_behind_ = false;
            unlock();
        });
}

void Printer::queue(Finding finding) {
    const std::lock_guard guard(queueing_);
    queued_.push_back(std::move(finding));
    if (is_behind_.exchange(true)) return;
    start_passing_thread(
        [](void* self) -> void* {
            static_cast<Printer*>(self)->catch_up();
            return nullptr;
        },
        this);
}

void Printer::print_queued() noexcept {
    const int saved_errno = errno;
    int cancellation = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);  // Reading symbols opens files.
    {
        const std::lock_guard printing(printing_);
        std::unique_lock queueing(queueing_);
        for (; !queued_.empty(); queued_.pop_front()) {
            const Finding& oldest = queued_.front();
            queueing.unlock();
            despite_memory([&] { print(oldest); });
            queueing.lock();
        }
        is_behind_ = false;
    }
    pthread_setcancelstate(cancellation, nullptr);
    errno = saved_errno;
}

void Printer::print(const Finding& finding) const {
    std::string words =
        fmt::format("anyverbs[{}]: {} [{}]: {}\n", getpid(), finding.severity, finding.kind, finding.message);
    std::string json = fmt::format(R"({{"severity":"{}","kind":"{}","message":"{}","pid":{},"program":"{}","stacks":[)",
                                   finding.severity, finding.kind, escaped(finding.message), getpid(),
                                   escaped(program_invocation_short_name));
    for (const Place& place : finding.places) {
        const std::vector<Frame> frames = place.stack != nullptr ? symbolise(*place.stack) : std::vector<Frame>();
        if (frames.empty()) continue;
        words += fmt::format("  {}:\n", place.role);
        json += fmt::format(R"({}{{"role":"{}","frames":[)", comma_after(json), place.role);
        for (const Frame& frame : frames) {
            words += as_text(frame, &frame - frames.data());
            json += comma_after(json) + as_json(frame);
        }
        json += "]}";
    }
    write_bytes(STDERR_FILENO, words.data(), words.size());
    if (!report_.empty()) append_to_report(json + "]}\n");
}

void Printer::append_to_report(const std::string& line) const {
    const Descriptor file(static_cast<int>(
        syscall(SYS_openat, AT_FDCWD, report_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)));
    errno = file ? ENOSPC : errno;  // Which is what a short write means.
    if (!file || syscall(SYS_write, file.get(), line.data(), line.size()) != static_cast<long>(line.size()))
        warn("this finding is missing from {}: {}", report_, std::strerror(errno));
}

}  // namespace anyverbs::nic::check
