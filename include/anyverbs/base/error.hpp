// The one exception of the API.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>
#include <system_error>

namespace anyverbs {

// How a work request ended. The values are those of ibv_wc_status.
enum class Status {
    success = IBV_WC_SUCCESS,
    local_length_error = IBV_WC_LOC_LEN_ERR,
    local_operation_error = IBV_WC_LOC_QP_OP_ERR,
    local_protection_error = IBV_WC_LOC_PROT_ERR,
    flushed = IBV_WC_WR_FLUSH_ERR,
    bind_error = IBV_WC_MW_BIND_ERR,
    bad_response = IBV_WC_BAD_RESP_ERR,
    local_access_error = IBV_WC_LOC_ACCESS_ERR,
    remote_invalid_request = IBV_WC_REM_INV_REQ_ERR,
    remote_access_error = IBV_WC_REM_ACCESS_ERR,
    remote_operation_error = IBV_WC_REM_OP_ERR,
    retries_exceeded = IBV_WC_RETRY_EXC_ERR,
    rnr_retries_exceeded = IBV_WC_RNR_RETRY_EXC_ERR,
    remote_invalid_destination = IBV_WC_REM_INV_RD_REQ_ERR,
    remote_abort = IBV_WC_REM_ABORT_ERR,
    fatal_error = IBV_WC_FATAL_ERR,
    response_timeout = IBV_WC_RESP_TIMEOUT_ERR,
    general_error = IBV_WC_GENERAL_ERR,
};

std::string to_string(Status status);

// code() is an errno: compare it with std::errc, or take code().value().
class Error : public std::system_error {
public:
    Error(std::string call, int number, std::string cause, Status status = Status::success, std::uint64_t id = 0);

    // "ibv_create_cq: Invalid argument (EINVAL): " and the cause.
    [[nodiscard]] const char* what() const noexcept override { return text_.c_str(); }
    // The C function or the part of this API that failed.
    [[nodiscard]] const std::string& call() const noexcept { return call_; }
    // Why, and what to do about it. Empty where hardware gave only an errno.
    [[nodiscard]] const std::string& cause() const noexcept { return cause_; }
    // If a work request failed, how; the errno is then EIO. Otherwise `success`.
    [[nodiscard]] Status status() const noexcept { return status_; }
    // The id that the caller gave to that request or batch, or 0.
    [[nodiscard]] std::uint64_t id() const noexcept { return id_; }

private:
    std::string call_;
    std::string cause_;
    std::string text_;
    Status status_;
    std::uint64_t id_;
};

namespace detail {

[[noreturn]] void throw_timeout(const char* call);

}  // namespace detail
}  // namespace anyverbs
