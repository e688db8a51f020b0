// The set-up that the examples share. It has no bug. Each example plays both sides in one process, so that it reads
// from top to bottom; between two hosts, the sides would exchange their numbers and keys over a socket.
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr uint32_t buffer_size = 4096;
constexpr uint32_t queue_depth = 16;
constexpr int all_rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

// What each step of an RC queue pair needs.
constexpr int init_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr int rtr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr int rts_mask =
    IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

struct Side {
    ibv_pd* pd;
    ibv_cq* send_cq;
    ibv_cq* recv_cq;
    ibv_qp* qp;
    char* buffer;
    ibv_mr* mr;
};

struct Pair {
    ibv_context* context;
    Side client;
    Side server;
};

inline void fail(const char* what, const char* why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

// For the calls that return an errno.
inline void check(int error, const char* call) {
    if (error != 0) fail(call, strerror(error));
}

// For the calls that return a pointer.
template <class Object>
Object* check(Object* made, const char* call) {
    if (made == nullptr) fail(call, strerror(errno));
    return made;
}

inline ibv_mr* register_memory(ibv_pd* pd, void* memory, size_t length, unsigned rights = all_rights) {
    return check(ibv_reg_mr(pd, memory, length, rights), "ibv_reg_mr");
}

inline ibv_cq* create_cq(ibv_context* context, int entries, ibv_comp_channel* channel = nullptr) {
    return check(ibv_create_cq(context, entries, nullptr, channel, 0), "ibv_create_cq");
}

inline ibv_qp* create_qp(ibv_pd* pd, ibv_cq* send_cq, ibv_cq* recv_cq, uint32_t entries = 1, uint32_t inline_size = 0) {
    ibv_qp_init_attr wanted = {.send_cq = send_cq, .recv_cq = recv_cq, .qp_type = IBV_QPT_RC};
    wanted.cap = {queue_depth, queue_depth, entries, 1, inline_size};
    return check(ibv_create_qp(pd, &wanted), "ibv_create_qp");
}

// The completion queues have room for a second queue pair.
inline Side open_side(ibv_context* context) {
    Side side = {check(ibv_alloc_pd(context), "ibv_alloc_pd")};
    side.send_cq = create_cq(context, 2 * queue_depth);
    side.recv_cq = create_cq(context, 2 * queue_depth);
    side.qp = create_qp(side.pd, side.send_cq, side.recv_cq);
    side.buffer = check(static_cast<char*>(calloc(1, buffer_size)), "calloc");
    side.mr = register_memory(side.pd, side.buffer, buffer_size);
    return side;
}

inline Pair open_pair() {
    ibv_device** devices = check(ibv_get_device_list(nullptr), "ibv_get_device_list");
    if (devices[0] == nullptr) fail("no RDMA device", "start this with `anyverbs run --`");
    ibv_context* context = check(ibv_open_device(devices[0]), "ibv_open_device");
    ibv_free_device_list(devices);
    return {context, open_side(context), open_side(context)};
}

// All that a queue pair needs to reach this peer.
inline ibv_qp_attr attributes_for(const ibv_qp* peer) {
    ibv_port_attr port = {};
    check(ibv_query_port(peer->context, 1, &port), "ibv_query_port");
    ibv_qp_attr attributes = {.path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num};
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    attributes.port_num = attributes.ah_attr.port_num = 1;
    attributes.ah_attr.dlid = port.lid;
    attributes.ah_attr.is_global = 1;
    attributes.ah_attr.grh.hop_limit = 64;
    check(ibv_query_gid(peer->context, 1, 0, &attributes.ah_attr.grh.dgid), "ibv_query_gid");
    attributes.max_rd_atomic = attributes.max_dest_rd_atomic = 1;
    attributes.timeout = attributes.min_rnr_timer = 12;
    attributes.retry_cnt = attributes.rnr_retry = 7;
    return attributes;
}

inline void move_to(ibv_qp_state state, ibv_qp* qp, ibv_qp_attr attributes, int mask) {
    attributes.qp_state = state;
    check(ibv_modify_qp(qp, &attributes, mask), "ibv_modify_qp");
}

inline void connect_qp(ibv_qp* qp, const ibv_qp_attr& attributes) {
    move_to(IBV_QPS_INIT, qp, attributes, init_mask);
    move_to(IBV_QPS_RTR, qp, attributes, rtr_mask);
    move_to(IBV_QPS_RTS, qp, attributes, rts_mask);
}

inline void connect_both(ibv_qp* one, ibv_qp* other) {
    connect_qp(one, attributes_for(other));
    connect_qp(other, attributes_for(one));
}

inline Pair connected_pair() {
    const Pair pair = open_pair();
    connect_both(pair.client.qp, pair.server.qp);
    return pair;
}

inline void close_pair(const Pair& pair) {
    const Side sides[] = {pair.client, pair.server};
    for (const Side& side : sides) {
        check(ibv_destroy_qp(side.qp), "ibv_destroy_qp");
        check(ibv_destroy_cq(side.send_cq), "ibv_destroy_cq");
        check(ibv_destroy_cq(side.recv_cq), "ibv_destroy_cq");
        check(ibv_dereg_mr(side.mr), "ibv_dereg_mr");
        check(ibv_dealloc_pd(side.pd), "ibv_dealloc_pd");
        free(side.buffer);
    }
    check(ibv_close_device(pair.context), "ibv_close_device");
}

inline ibv_sge piece_of(const ibv_mr* mr, uint32_t offset, uint32_t length) {
    return {reinterpret_cast<uintptr_t>(mr->addr) + offset, length, mr->lkey};
}

inline void post_receive(ibv_qp* qp, ibv_sge piece, uint64_t id = 0) {
    ibv_recv_wr request = {.wr_id = id, .sg_list = &piece, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    check(ibv_post_recv(qp, &request, &refused), "ibv_post_recv");
}

inline void post(ibv_qp* qp, ibv_send_wr request) {
    ibv_send_wr* refused = nullptr;
    check(ibv_post_send(qp, &request, &refused), "ibv_post_send");
}

inline void post_send(ibv_qp* qp, ibv_sge piece, unsigned flags = IBV_SEND_SIGNALED) {
    post(qp, {.sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = flags});
}

inline void post_rdma(ibv_qp* qp, ibv_wr_opcode opcode, ibv_sge piece, const void* remote, uint32_t rkey,
                      unsigned flags = IBV_SEND_SIGNALED, uint64_t id = 0) {
    ibv_send_wr request = {.wr_id = id, .sg_list = &piece, .num_sge = 1, .opcode = opcode, .send_flags = flags};
    request.wr.rdma = {reinterpret_cast<uintptr_t>(remote), rkey};
    post(qp, request);
}

inline ibv_wc next_completion(ibv_cq* cq) {
    ibv_wc completion = {};
    int count = 0;
    while (count == 0) count = ibv_poll_cq(cq, 1, &completion);
    if (count < 0) fail("ibv_poll_cq", "failed");
    return completion;
}

inline void await_success(ibv_cq* cq) {
    const ibv_wc_status status = next_completion(cq).status;
    if (status != IBV_WC_SUCCESS) fail("completion", ibv_wc_status_str(status));
}
