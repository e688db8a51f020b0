#include "nic/inspect/check/printer.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <span>
#include <string_view>
#include <utility>

#include "nic/base/forks.hpp"
#include "nic/base/supervised.hpp"
#include "nic/base/system.hpp"
#include "nic/base/threads.hpp"
#include "nic/inspect/check/callers.hpp"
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
    return fmt::format("    #{} {}{}{}\n", depth, escaped(frame.function), frame.function.empty() ? "" : " at ",
                       escaped(place_of(frame)));
}

std::string as_json(const Frame& frame) {
    return fmt::format(R"({{"function":"{}","file":"{}","line":{},"module":"{}","offset":{}}})",
                       escaped(frame.function), escaped(frame.file), frame.line, escaped(frame.module), frame.offset);
}

const char* comma_after(const std::string& json) noexcept { return json.back() == '[' ? "" : ","; }

std::atomic<std::uint64_t>& count_of(settings::RunRecord& record, Severity severity) noexcept {
    return severity == Severity::error ? record.errors : record.advice;
}

struct Trace {
    const char* role;
    std::vector<Frame> frames;
};

// A finding with its symbols.
struct Resolved {
    explicit Resolved(const Finding& of) : finding(of) {
        for (const Place& place : finding.places) {
            std::vector<Frame> frames = place.stack != nullptr ? symbolise(*place.stack) : std::vector<Frame>();
            if (!frames.empty()) traces.push_back({place.role, std::move(frames)});
        }
    }

    [[nodiscard]] const char* severity() const noexcept {
        return finding.severity == Severity::error ? "error" : "advice";
    }
    [[nodiscard]] std::string_view kind() const noexcept {
        return settings::finding_names[static_cast<std::size_t>(finding.kind)];
    }
    [[nodiscard]] const Frame* caller() const noexcept {
        return traces.empty() ? nullptr : caller_in(traces.front().frames);
    }
    [[nodiscard]] std::string suppression() const {
        const Frame* frame = caller() != nullptr || traces.empty() ? caller() : traces.front().frames.data();
        return settings::suppression_for(kind(), frame != nullptr ? name_of(*frame) : "");
    }
    [[nodiscard]] bool is_among(std::span<const settings::Suppression> lines) const {
        return is_suppressed(lines, finding.kind, {}) || std::ranges::any_of(traces, [&](const Trace& trace) {
                   return is_suppressed(lines, finding.kind, trace.frames);
               });
    }
    [[nodiscard]] bool can_be_followed() const {
        if (finding.severity == Severity::error || caller() == nullptr || is_users(*caller())) return true;
        // What a library has made, the program may still be the one to destroy.
        return finding.kind == FindingKind::leak && !caller()->is_in_program;
    }

    const Finding& finding;
    std::vector<Trace> traces;
};

std::string as_text(const Resolved& found) {
    std::string words =
        fmt::format("anyverbs[{}]: {} [{}]: {}\n", getpid(), found.severity(), found.kind(), found.finding.message);
    for (const auto& [role, frames] : found.traces) {
        words += fmt::format("  {}:\n", role);
        for (const Frame& frame : frames) words += as_text(frame, &frame - frames.data());
    }
    return words + fmt::format("  {}  # In a file for --suppress, this line silences it, and its like from there.\n",
                               found.suppression());
}

std::string as_brief(const Resolved& found) {
    const Frame* caller = found.caller();
    if (caller == nullptr) return found.finding.brief;
    const std::string file = caller->file.substr(caller->file.rfind('/') + 1);
    return fmt::format("{} from {}", found.finding.brief,
                       escaped(file.empty() ? name_of(*caller) : fmt::format("{}:{}", file, caller->line)));
}

std::string as_json(const Resolved& found) {
    std::string json = fmt::format(
        R"({{"severity":"{}","kind":"{}","message":"{}","pid":{},"program":"{}","suppression":"{}","stacks":[)",
        found.severity(), found.kind(), escaped(found.finding.message), getpid(),
        escaped(program_invocation_short_name), found.suppression());
    for (const auto& [role, frames] : found.traces) {
        json += fmt::format(R"({}{{"role":"{}","frames":[)", comma_after(json), role);
        for (const Frame& frame : frames) json += comma_after(json) + as_json(frame);
        json += "]}";
    }
    return json + "]}\n";
}

}  // namespace

Printer::Printer(const settings::Settings& settings)
    : report_(settings.report),
      suppressions_(settings.suppressions),
      prints_all_advice_(settings.explain == settings::Explain::all) {
    static Printer* const self = this;
    static constexpr auto unlock = [] {
        self->queueing_.unlock();
        self->printing_.unlock();
    };
    const auto lock = [] {
        self->printing_.lock();
        self->queueing_.lock();
    };
    const auto start_afresh = [] {
        self->queued_.clear();
        self->briefs_.clear();
        self->suppressed_ = 0;
        self->is_behind_ = false;
        unlock();
    };
    follow_forks({lock, unlock, start_afresh});  // It is made together with the NIC, while forks are held up.
}

void Printer::queue(Finding finding) {
    const std::lock_guard guard(queueing_);
    queued_.push_back(std::move(finding));
    // At once, since the process may die before it is printed.
    if (settings::RunRecord* record = run_record()) ++count_of(*record, queued_.back().severity);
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

void Printer::print(const Finding& finding) {
    const Resolved found(finding);
    settings::RunRecord* record = run_record();
    if (found.is_among(suppressions_)) {
        if (record == nullptr) {
            ++suppressed_;
        } else {
            --count_of(*record, finding.severity);
            ++record->suppressed;
        }
        return;
    }
    if (!prints_all_advice_ && !found.can_be_followed()) {
        if (record != nullptr) --count_of(*record, finding.severity);
    } else if (!finding.brief.empty()) {
        briefs_.push_back(as_brief(found));
    } else {
        const std::string words = as_text(found);
        write_bytes(STDERR_FILENO, words.data(), words.size());
        *finding.was_printed = true;
    }
    if (!report_.empty()) append_to_report(as_json(found));
}

void Printer::sum_up() noexcept {
    constexpr std::size_t most_listed = 6;
    catch_up();
    const std::lock_guard printing(printing_);
    if (!briefs_.empty()) {
        Line list;
        for (std::size_t i = 0; i < std::min(briefs_.size(), most_listed); ++i)
            list.add("{}{}", i == 0 ? "" : ", ", std::string_view(briefs_[i]));
        if (briefs_.size() > most_listed) list.add(", and others from {} more places", briefs_.size() - most_listed);
        warn(
            "advice [leak]: on its way out of the failure, the process has left {}. --report FILE gives the stack "
            "traces",
            list.view());
        briefs_.clear();
    }
    if (suppressed_ != 0)
        despite_memory([this] { warn("{}", settings::were_suppressed(std::exchange(suppressed_, 0))); });
}

void Printer::append_to_report(const std::string& line) const {
    const Descriptor file(static_cast<int>(
        syscall(SYS_openat, AT_FDCWD, report_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)));
    errno = file ? ENOSPC : errno;  // Which is what a short write means.
    if (!file || syscall(SYS_write, file.get(), line.data(), line.size()) != static_cast<long>(line.size()))
        warn("this finding is missing from {}: {}", report_, std::strerror(errno));
}

}  // namespace anyverbs::nic::check
