// The device's own status codes, which programs read from vendor_err.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "nic/protocol/responder_record.hpp"

namespace anyverbs::nic::efa {

enum class VendorError : std::uint8_t {
    ok = 0,
    flushed = 1,
    malformed = 3,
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

constexpr ibv_wc_status verbs_status(VendorError status) noexcept {
    switch (status) {
        case VendorError::ok: return IBV_WC_SUCCESS;
        case VendorError::flushed: return IBV_WC_WR_FLUSH_ERR;
        case VendorError::malformed:
        case VendorError::bad_address_handle: return IBV_WC_LOC_QP_OP_ERR;
        case VendorError::bad_lkey: return IBV_WC_LOC_PROT_ERR;
        case VendorError::bad_length: return IBV_WC_LOC_LEN_ERR;
        case VendorError::bad_remote_address: return IBV_WC_REM_ACCESS_ERR;
        case VendorError::no_such_queue: return IBV_WC_REM_INV_RD_REQ_ERR;
        case VendorError::not_ready: return IBV_WC_RNR_RETRY_EXC_ERR;
        case VendorError::receive_too_short:
        case VendorError::feature_mismatch: return IBV_WC_REM_INV_REQ_ERR;
        case VendorError::bad_response: return IBV_WC_BAD_RESP_ERR;
        case VendorError::unknown_sender: return IBV_WC_REM_OP_ERR;
        case VendorError::stopped_answering:
        case VendorError::never_answered: return IBV_WC_RESP_TIMEOUT_ERR;
    }
    return IBV_WC_GENERAL_ERR;
}

// For a status that a fault rule has chosen.
constexpr VendorError nearest_status(ibv_wc_status wanted) noexcept {
    for (auto code = static_cast<std::uint8_t>(VendorError::flushed);
         code <= static_cast<std::uint8_t>(VendorError::never_answered); ++code) {
        if (wanted != IBV_WC_GENERAL_ERR && VendorError{code} != VendorError::malformed &&
            verbs_status(VendorError{code}) == wanted)
            return VendorError{code};
    }
    return wanted == IBV_WC_RETRY_EXC_ERR ? VendorError::stopped_answering : VendorError::bad_response;
}

// The reverse, for a failure that no peer has a part in.
constexpr VendorError local_status(ibv_wc_status status) noexcept {
    switch (status) {
        case IBV_WC_LOC_QP_OP_ERR: return VendorError::bad_address_handle;
        case IBV_WC_LOC_PROT_ERR: return VendorError::bad_lkey;
        case IBV_WC_LOC_LEN_ERR: return VendorError::bad_length;
        default: return VendorError::flushed;
    }
}

}  // namespace anyverbs::nic::efa
