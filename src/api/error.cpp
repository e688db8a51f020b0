#include "anyverbs/base/error.hpp"

#include <cstring>
#include <utility>

#include "anyverbs/verbs/memory.hpp"
#include "api/failure.hpp"
#include "api/table.hpp"
#include "settings/errno_names.hpp"

namespace anyverbs {
namespace {

struct Meaning {
    Status status;
    const char* name;
    const char* cause;
};

constexpr Meaning meanings[] = {
    {Status::success, "success", ""},
    {Status::local_length_error, "local_length_error",
     "the message is longer than the transport allows, or than the receive that was posted for it"},
    {Status::local_operation_error, "local_operation_error", "this queue pair cannot carry out such a request"},
    {Status::local_protection_error, "local_protection_error",
     "a local slice is not inside an open region of this domain, or the region lacks local_write"},
    {Status::flushed, "flushed",
     "the queue pair was in the error state, after a disconnection or an earlier failure, and did not carry it out"},
    {Status::bind_error, "bind_error",
     "the key is still bound, or the region lacks bind_windows or a right that the window grants"},
    {Status::bad_response, "bad_response", "the peer's answer made no sense"},
    {Status::local_access_error, "local_access_error", "a peer's write with an immediate was not allowed here"},
    {Status::remote_invalid_request, "remote_invalid_request",
     "the peer's receive is too short, an atomic is not aligned to 8 bytes, or its queue pair forbids the operation"},
    {Status::remote_access_error, "remote_access_error",
     "the peer's region is closed, does not hold that range, or was registered without the right (remote_read, "
     "remote_write or remote_atomic); or the DC key is wrong"},
    {Status::remote_operation_error, "remote_operation_error",
     "the peer's receive names memory that it cannot write; or, on SRD, the peer has no address handle for us"},
    {Status::retries_exceeded, "retries_exceeded",
     "the peer did not answer: it has gone, is not connected yet, or is not at that address"},
    {Status::rnr_retries_exceeded, "rnr_retries_exceeded",
     "the peer had no receive posted. Post receives first, or set rnr_retries to 7"},
    {Status::remote_invalid_destination, "remote_invalid_destination",
     "the peer has no queue pair with that number and key"},
    {Status::remote_abort, "remote_abort", "the peer gave the operation up"},
    {Status::fatal_error, "fatal_error", "the device has failed"},
    {Status::response_timeout, "response_timeout", "the peer did not answer"},
    {Status::general_error, "general_error", "the device gave no reason"},
};

const Meaning* meaning_of(Status status) {
    for (const Meaning& meaning : meanings) {
        if (meaning.status == status) return &meaning;
    }
    return nullptr;
}

}  // namespace

std::string to_string(Status status) {
    const Meaning* meaning = meaning_of(status);
    return meaning != nullptr ? meaning->name : fmt::format("status {}", static_cast<int>(status));
}

Error::Error(std::string call, int number, std::string cause, Status status, std::uint64_t id)
    : system_error(number, std::generic_category()),
      call_(std::move(call)),
      cause_(std::move(cause)),
      status_(status),
      id_(id) {
    const char* name = settings::errno_name(number);
    text_ = id != 0 ? fmt::format("{} with id {}: ", call_, id) : call_ + ": ";
    text_ +=
        status != Status::success ? to_string(status) : fmt::format("{} ({})", code().message(), name ? name : "?");
    if (!cause_.empty()) text_ += ": " + cause_;
}

namespace detail {

std::string last_word_on(std::uint32_t queue_pair) {
    const Table* table = chosen_table();
    return table != nullptr && table->is_software() ? table->anyverbs_work_cause(queue_pair, nullptr) : "";
}

std::string cause_of_work(Status status, std::uint32_t queue_pair, std::uint64_t id) {
    const Meaning* meaning = meaning_of(status);
    std::string usual = meaning != nullptr ? meaning->cause : "";
    const Table* table = chosen_table();
    if (table == nullptr || !table->is_software()) return usual;
    if (status == Status::flushed) {
        const std::string earlier = last_word_on(queue_pair);
        return earlier.empty() ? usual : fmt::format("{}. Before that: {}", usual, earlier);
    }
    const std::string known = table->anyverbs_work_cause(queue_pair, &id);
    return known.empty() ? usual : known;
}

const char* take_cause() noexcept {
    const Table* table = chosen_table();
    return table != nullptr && table->is_software() ? table->anyverbs_last_cause() : "";
}

void fail_with(const char* call, int number, fmt::string_view cause, fmt::format_args arguments) {
    throw Error(call, number, fmt::vformat(cause, arguments));
}

void refused(const char* call, int number, const std::string& hint) {
    const char* cause = take_cause();
    if (*cause != '\0') throw Error(call, number, cause);
    if (number == EMFILE) throw Error(call, number, no_free_descriptor);
    throw Error(call, number != 0 ? number : EIO, hint);
}

void check_limit(const char* call, const char* what, std::uint64_t value, std::uint64_t limit,
                 const std::string& whose) {
    if (value > limit) fail(call, EINVAL, "{} is {}, but {} allows at most {}", what, value, whose, limit);
}

void throw_timeout(const char* call) { throw Error(call, ETIMEDOUT, "the time ran out"); }

void throw_outside(std::uint64_t offset, std::uint64_t length, std::uint64_t size) {
    if (offset > size) {
        fail("slice", ERANGE, "offset {} lies outside a buffer of {} bytes", static_cast<std::int64_t>(offset), size);
    }
    if (length > size - offset) {
        fail("slice", ERANGE, "{} bytes at offset {} do not fit in a buffer of {} bytes", length, offset, size);
    }
    fail("slice", ERANGE, "a slice holds less than 4 GiB, and {} bytes are more. Take them in parts", length);
}

}  // namespace detail
}  // namespace anyverbs
