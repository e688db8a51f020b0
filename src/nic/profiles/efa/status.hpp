// The device's own status codes, which programs read from vendor_err.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include "nic/protocol/responder_record.hpp"

namespace anyverbs::nic::efa {

enum class Status : std::uint8_t {
    ok = 0,
    flushed = 1,
    bad_address_handle = 4,
    bad_lkey = 5,
    bad_length = 6,
    bad_remote_address = 7,
    no_such_queue = 9,
    not_ready = 10,
    receive_too_short = 11,
    bad_response = 12,
    stopped_answering = 13,
    unknown_sender = 14,
    never_answered = 15,
    feature_mismatch = 18,
};

constexpr ibv_wc_status verbs_status(Status status) noexcept {
    switch (status) {
        case Status::ok: return IBV_WC_SUCCESS;
        case Status::flushed: return IBV_WC_WR_FLUSH_ERR;
        case Status::bad_address_handle: return IBV_WC_LOC_QP_OP_ERR;
        case Status::bad_lkey: return IBV_WC_LOC_PROT_ERR;
        case Status::bad_length: return IBV_WC_LOC_LEN_ERR;
        case Status::bad_remote_address: return IBV_WC_REM_ACCESS_ERR;
        case Status::no_such_queue: return IBV_WC_REM_INV_RD_REQ_ERR;
        case Status::not_ready: return IBV_WC_RNR_RETRY_EXC_ERR;
        case Status::receive_too_short:
        case Status::feature_mismatch: return IBV_WC_REM_INV_REQ_ERR;
        case Status::bad_response: return IBV_WC_BAD_RESP_ERR;
        case Status::unknown_sender: return IBV_WC_REM_OP_ERR;
        case Status::stopped_answering:
        case Status::never_answered: return IBV_WC_RESP_TIMEOUT_ERR;
    }
    return IBV_WC_GENERAL_ERR;
}

// For a status that a fault rule has chosen.
constexpr Status nearest_status(ibv_wc_status wanted) noexcept {
    for (auto code = static_cast<std::uint8_t>(Status::flushed);
         code <= static_cast<std::uint8_t>(Status::never_answered); ++code) {
        if (wanted != IBV_WC_GENERAL_ERR && verbs_status(Status{code}) == wanted) return Status{code};
    }
    return wanted == IBV_WC_RETRY_EXC_ERR ? Status::stopped_answering : Status::bad_response;
}

// The reverse, for a failure that no peer has a part in.
constexpr Status local_status(ibv_wc_status status) noexcept {
    switch (status) {
        case IBV_WC_LOC_QP_OP_ERR: return Status::bad_address_handle;
        case IBV_WC_LOC_PROT_ERR: return Status::bad_lkey;
        case IBV_WC_LOC_LEN_ERR: return Status::bad_length;
        default: return Status::flushed;
    }
}

}  // namespace anyverbs::nic::efa
