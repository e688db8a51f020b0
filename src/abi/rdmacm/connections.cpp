// Connecting, accepting, rejecting and disconnecting.
#include <algorithm>

#include "abi/rdmacm/handle.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using namespace anyverbs::abi::rdmacm;
using nic::cm::Id;
using nic::cm::MessageStatus;

namespace {

// 0xff asks for `most`.
std::uint8_t settle_depth(const char* name, std::uint8_t wanted, std::uint8_t most, std::uint32_t limit, bool checks) {
    static_assert(int{RDMA_MAX_RESP_RES} == int{RDMA_MAX_INIT_DEPTH});
    if (wanted == RDMA_MAX_RESP_RES) return static_cast<std::uint8_t>(std::min<std::uint32_t>(most, limit));
    if (checks && wanted > limit) {
        nic::refuse(EINVAL, "{} is {}, over the device's limit of {}: 255 asks for the most", name, wanted, limit);
    }
    return wanted;
}

// Fills in defaults and the id's own queue pair. The last two arguments are the depths that the peer could match.
rdma_conn_param settle(Handle& handle, const rdma_conn_param* wanted, std::uint8_t most_served,
                       std::uint8_t most_started) {
    const std::uint32_t limit = handle.device().caps().max_rd_atomic;
    if (wanted == nullptr && handle.qp == nullptr && handle.ps == RDMA_PS_TCP) {
        nic::refuse(EINVAL, "the id has no queue pair: call rdma_create_qp, or name your own in conn_param.qp_num");
    }
    constexpr rdma_conn_param defaults{.responder_resources = RDMA_MAX_RESP_RES,
                                       .initiator_depth = RDMA_MAX_INIT_DEPTH,
                                       .retry_count = 7,
                                       .rnr_retry_count = 7};
    rdma_conn_param result = wanted != nullptr ? *wanted : defaults;
    if (handle.qp_type != IBV_QPT_UD) {
        const bool checks = handle.ps == RDMA_PS_TCP;  // Elsewhere it is the queue pair that refuses.
        result.responder_resources =
            settle_depth("responder_resources", result.responder_resources, most_served, limit, checks);
        result.initiator_depth = settle_depth("initiator_depth", result.initiator_depth, most_started, limit, checks);
    }
    if (handle.qp != nullptr) {
        result.qp_num = handle.qp->qp_num;
        result.srq = handle.qp->srq != nullptr;
    }
    return result;
}

int reject(const char* call, rdma_cm_id* id, const void* private_data, std::uint8_t length, MessageStatus reason) {
    return returning_minus_one(
        call, [&] { Handle::from(id).locked([&](Id& inner) { inner.reject(private_data, length, reason); }); });
}

Handle& without_queue_pair(rdma_cm_id* id) {
    Handle& handle = Handle::from(id);
    if (handle.qp != nullptr) {
        nic::refuse(EINVAL,
                    "the id has a queue pair from rdma_create_qp: this call is for one that you manage yourself");
    }
    return handle;
}

}  // namespace

extern "C" {

int rdma_connect(rdma_cm_id* id, rdma_conn_param* conn_param) {
    return completing(__func__, id, [&](Handle& handle) {
        const rdma_conn_param parameters = settle(handle, conn_param, RDMA_MAX_RESP_RES, RDMA_MAX_INIT_DEPTH);
        handle.locked([&](Id& inner) { inner.connect(parameters); });
        return true;
    });
}

int rdma_get_request(rdma_cm_id* listen, rdma_cm_id** id) {
    const auto prepare = [&] {
        given(id, "id");
        Handle& listener = Handle::from(listen);
        if (!listener.synchronous) nic::refuse(EINVAL, "the listener has an event channel: use rdma_get_cm_event");
        listener.locked([](const Id& inner) { inner.check_listening(); });
    };
    if (returning_errno(__func__, prepare) != 0) return -1;
    auto& listener = *static_cast<Handle*>(listen);
    rdma_cm_event* event = nullptr;  // Not the listener's own field: several threads may be waiting here.
    if (fetch_event(__func__, listener.channel, &event, false) != 0) return -1;

    return returning_minus_one(__func__, [&] {
        if (event->listen_id == nullptr) {
            listener.acknowledge_held_event();
            listener.event = event;
            nic::refuse(EINVAL, "the next event was not a connection request: it is in the listener's `event`");
        }
        rdma_cm_id* requester = event->id;
        requester->event = event;
        auto attributes = listener.request_queue_pair;
        if (attributes && rdma_create_qp(requester, listener.pd, &*attributes) != 0) {
            const int code = errno;
            rdma_destroy_id(requester);
            nic::refuse(code, "the request was rejected, because its queue pair could not be made");
        }
        *id = requester;
    });
}

int rdma_accept(rdma_cm_id* id, rdma_conn_param* conn_param) {
    return completing(__func__, id, [&](Handle& handle) {
        if (conn_param == nullptr && handle.qp == nullptr) {
            nic::refuse(EINVAL,
                        "conn_param is null and the id has no queue pair, so on hardware this call would "
                        "crash: call rdma_create_qp, or name your own in conn_param.qp_num");
        }
        const nic::cm::Offer request = handle.locked([](const Id& inner) { return inner.remote_offer(); });
        const rdma_conn_param parameters =
            settle(handle, conn_param, request.initiator_depth, request.responder_resources);
        const bool synchronous = handle.synchronous;  // Once accepted, another thread may destroy any other id.
        const bool connects = handle.qp_type != IBV_QPT_UD;
        if (connects && handle.qp != nullptr) {
            handle.locked([](const Id& inner) { inner.check_request(); });
            handle.connect_queue_pair(&parameters);
        }
        try {
            handle.locked([&](Id& inner) { inner.accept(parameters); });
        } catch (const nic::Refusal&) {
            handle.fail_queue_pair();
            throw;
        }
        if (!connects && synchronous) handle.acknowledge_held_event();
        return connects;
    });
}

int rdma_reject(rdma_cm_id* id, const void* private_data, std::uint8_t private_data_len) {
    return reject(__func__, id, private_data, private_data_len, MessageStatus::rejected);
}

int rdma_reject_ece(rdma_cm_id* id, const void* private_data, std::uint8_t private_data_len) {
    return reject(__func__, id, private_data, private_data_len, MessageStatus::vendor_option);
}

int rdma_establish(rdma_cm_id* id) {
    return returning_minus_one(__func__, [&] { without_queue_pair(id).locked([](Id& inner) { inner.establish(); }); });
}

int rdma_notify(rdma_cm_id* id, ibv_event_type event) {
    bool is_news = false;
    const auto notify = [&] { is_news = Handle::from(id).locked([&](Id& inner) { return inner.notify(event); }); };
    if (returning_errno(__func__, notify) != 0) return -1;
    if (is_news) return 0;
    errno = EISCONN;  // A correct program meets this whenever the RTU wins the race, so it is not explained.
    return -1;
}

int rdma_disconnect(rdma_cm_id* id) {
    return completing(__func__, id, [](Handle& handle) {
        handle.device();
        check_verb(handle.fail_queue_pair(), "ibv_modify_qp");
        const bool synchronous = handle.synchronous;
        if (!handle.locked([](Id& inner) { return inner.disconnect(); }) && synchronous) {
            nic::refuse(EINVAL,
                        "the id has no connection left, so librdmacm would wait for ever for an event: "
                        "disconnect a synchronous id once, and only if it was connected");
        }
        return true;
    });
}

int rdma_init_qp_attr(rdma_cm_id* id, ibv_qp_attr* qp_attr, int* qp_attr_mask) {
    return returning_minus_one(__func__, [&] {
        given(qp_attr_mask, "qp_attr_mask");
        ibv_qp_attr attributes{.qp_state = given(qp_attr, "qp_attr")->qp_state};
        *qp_attr_mask = Handle::from(id).locked([&](const Id& inner) { return inner.describe_transition(attributes); });
        *qp_attr = attributes;
    });
}

int rdma_set_local_ece(rdma_cm_id* id, ibv_ece* ece) {
    return returning_minus_one(__func__, [&] {
        if (given(ece, "ece")->vendor_id == 0 || ece->comp_mask != 0) {
            nic::refuse(EINVAL, "ece needs a vendor_id, and a comp_mask of 0");
        }
        without_queue_pair(id).locked([&](Id& inner) { inner.local_ece = *ece; });
    });
}

int rdma_get_remote_ece(rdma_cm_id* id, ibv_ece* ece) {
    return returning_minus_one(__func__, [&] {
        given(ece, "ece");
        *ece = without_queue_pair(id).locked([](const Id& inner) { return inner.remote_offer().ece; });
    });
}

}  // extern "C"
