// The conformance tests use the libfabric API alone. They test our provider, or with FABRIC_UNDER_TEST=efa the
// efa-direct and datagram endpoints of libfabric 2.6. Each difference between the two is marked by differs() or
// OURS_ONLY with its reason, and docs/endpoint.md lists them.
#pragma once

#include <gtest/gtest.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_rma.h>

#include <cstring>
#include <deque>

#include "support/deadline.hpp"
#include "support/memory.hpp"

namespace anyverbs::test {

inline const bool ours = std::getenv("FABRIC_UNDER_TEST") == nullptr;

template <class Value>
Value differs(Value here, Value efa) {
    return ours ? here : efa;
}

#define OURS_ONLY(reason) \
    if (!ours) GTEST_SKIP() << (reason)

// The FI_OPT_ names that the 1.17 headers lack.
enum Option : int {
    cuda_api_permitted = 10,
    shared_memory_permitted = 11,
    max_msg_size = 12,
    max_rma_size = 14,
    inject_msg_size = 16,
    inject_rma_size = 18,
    emulated_read = FI_OPT_EFA_RNR_RETRY + 1,
    emulated_write = FI_OPT_EFA_RNR_RETRY + 2,
    use_device_rdma = FI_OPT_EFA_RNR_RETRY + 4,
    sendrecv_in_order = FI_OPT_EFA_RNR_RETRY + 5,
    write_in_order = FI_OPT_EFA_RNR_RETRY + 6,
};

using Info = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;
using Change = std::function<void(fi_info&)>;

// Null for FI_ENODATA.
inline Info find(fi_ep_type type, const Change& change = {}) {
    const Info hints(fi_allocinfo(), fi_freeinfo);
    hints->caps = type == FI_EP_RDM ? FI_MSG | FI_RMA | FI_SOURCE : FI_MSG | FI_SOURCE;
    hints->mode = FI_CONTEXT2 | FI_MSG_PREFIX;
    hints->ep_attr->type = type;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    // efa's datagram endpoint is not safe for threads.
    if (ours || type == FI_EP_RDM) hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->fabric_attr->prov_name = strdup(differs("anyverbs", "efa"));
    if (!ours && type == FI_EP_RDM) hints->fabric_attr->name = strdup("efa-direct");
    if (change) change(*hints);
    fi_info* found = nullptr;
    const int status = fi_getinfo(fi_version(), nullptr, nullptr, 0, hints.get(), &found);
    EXPECT_TRUE(status == 0 || status == -FI_ENODATA) << status;
    return {status == 0 ? found : nullptr, fi_freeinfo};
}

struct Failure : fi_cq_err_entry {
    fi_addr_t source_of_newer_versions;
    std::string text;
};

struct Entry : fi_cq_data_entry {
    fi_addr_t source;
};

struct Plan {
    fi_ep_type type = FI_EP_RDM;
    Change change{};
    std::uint64_t bind_flags = 0;
    fi_wait_obj wait = FI_WAIT_NONE;
    std::size_t rnr_retries = 7;
    bool enabled = true;
};

// An endpoint with a domain of its own, and all that it needs.
struct Node {
    explicit Node(const Plan& plan = {}) : info(find(plan.type, plan.change)) {
        if (!info) give_up("there is no such endpoint");
        fi_av_attr table{.type = FI_AV_TABLE};
        fi_cq_attr queue{.format = FI_CQ_FORMAT_DATA, .wait_obj = plan.wait};
        fi_cntr_attr counter{.wait_obj = FI_WAIT_UNSPEC};
        open(fi_fabric(info->fabric_attr, &fabric, nullptr), fabric);
        open(fi_domain(fabric, info.get(), &domain, nullptr), domain);
        open(fi_av_open(domain, &table, &av, nullptr), av);
        mr = enrol(FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE);
        desc = fi_mr_desc(mr);
        for (fid_cq** cq : {&tx, &rx}) open(fi_cq_open(domain, &queue, cq, nullptr), *cq);
        for (fid_cntr** one : {&sent, &landed}) open(fi_cntr_open(domain, &counter, one, nullptr), *one);
        open(fi_endpoint(domain, info.get(), &ep, nullptr), ep);
        if (plan.rnr_retries != 7) must(set(FI_OPT_EFA_RNR_RETRY, plan.rnr_retries));
        if (plan.enabled) enable(plan.bind_flags);
    }
    Node(const Node&) = delete;
    ~Node() {
        for (; !opened.empty(); opened.pop_back()) EXPECT_EQ(fi_close(opened.back()), 0);
    }

    template <class Handle>
    void open(int status, Handle*& handle, Here here = Here()) {
        must(status, here);
        opened.push_back(&handle->fid);
    }
    fid_mr* enrol(std::uint64_t access) {
        fid_mr* region = nullptr;
        open(fi_mr_reg(domain, memory.data(), memory.size(), access, 0, 0, 0, &region, nullptr), region);
        return region;
    }
    void enable(std::uint64_t bind_flags = 0) const {
        must(fi_ep_bind(ep, &av->fid, 0));
        must(fi_ep_bind(ep, &tx->fid, FI_TRANSMIT | bind_flags));
        must(fi_ep_bind(ep, &rx->fid, FI_RECV));
        must(fi_ep_bind(ep, &sent->fid, FI_SEND));
        must(fi_ep_bind(ep, &landed->fid, FI_RECV | FI_REMOTE_WRITE));
        must(fi_enable(ep));
    }
    [[nodiscard]] std::array<char, 32> name() const {
        std::array<char, 32> bytes{};
        std::size_t size = bytes.size();
        must(fi_getname(&ep->fid, bytes.data(), &size));
        return bytes;
    }
    fi_addr_t meet(const Node& other) const {
        fi_addr_t place = FI_ADDR_NOTAVAIL;
        EXPECT_EQ(fi_av_insert(av, other.name().data(), 1, &place, 0, nullptr), 1);
        return place;
    }
    template <class Value>
    int set(int option, Value value) const {
        return fi_setopt(&ep->fid, FI_OPT_ENDPOINT, option, &value, sizeof value);
    }
    // The value, or the negative error.
    template <class Value = std::size_t>
    [[nodiscard]] long get(int option) const {
        Value value{};
        std::size_t size = sizeof value;
        const int status = fi_getopt(&ep->fid, FI_OPT_ENDPOINT, option, &value, &size);
        return status != 0 ? status : static_cast<long>(value);
    }

    std::uint8_t* at(std::size_t offset = 0) { return memory.data() + offset; }
    Bytes bytes(std::size_t offset, std::size_t size) { return {at(offset), size}; }
    std::uint64_t address(std::size_t offset = 0) { return reinterpret_cast<std::uintptr_t>(at(offset)); }
    fi_context2* fresh() { return &contexts.emplace_back(); }
    void expect(int count = 1) {
        for (int i = 0; i < count; ++i) must(fi_recv(ep, at(256 * i), 256, desc, FI_ADDR_UNSPEC, fresh()));
    }
    ssize_t send(fi_addr_t peer, std::size_t size, void* context, std::uint64_t flags) {
        const iovec buffer{at(), size};
        const fi_msg message{&buffer, &desc, 1, peer, context, 0};
        return fi_sendmsg(ep, &message, flags);
    }

    Info info;
    std::vector<std::uint8_t> memory = std::vector<std::uint8_t>(1 << 16);
    std::deque<fi_context2> contexts;
    std::vector<fid*> opened;
    fid_fabric* fabric = nullptr;
    fid_domain* domain = nullptr;
    fid_av* av = nullptr;
    fid_mr* mr = nullptr;
    void* desc = nullptr;
    fid_cq *tx = nullptr, *rx = nullptr;
    fid_cntr *sent = nullptr, *landed = nullptr;
    fid_ep* ep = nullptr;
};

// Two that know each other, as address 0.
struct Pair {
    explicit Pair(const Plan& plan = {}) : a(plan), b(plan) { EXPECT_EQ(a.meet(b) + b.meet(a), 0U); }
    Node a, b;
};

inline ssize_t read_one(fid_cq* cq, Entry& entry) {
    ssize_t status = 0;
    wait_until([&] { return (status = fi_cq_readfrom(cq, &entry, 1, &entry.source)) != -FI_EAGAIN; });
    return status;
}

inline Entry next(fid_cq* cq, Here here = Here()) {
    Entry entry{};
    if (const ssize_t status = read_one(cq, entry); status != 1) give_up(fi_strerror(static_cast<int>(-status)), here);
    return entry;
}

inline Failure next_failure(fid_cq* cq, Here here = Here()) {
    Entry entry{};
    Failure failure{};
    if (read_one(cq, entry) != -FI_EAVAIL || fi_cq_readerr(cq, &failure, 0) != 1) give_up("nothing failed", here);
    failure.text = fi_cq_strerror(cq, failure.prov_errno, failure.err_data, nullptr, 0);
    return failure;
}

inline bool stays_empty(fid_cq* cq) {
    Entry entry{};
    return !happens_within(a_while, [&] { return fi_cq_read(cq, &entry, 1) != -FI_EAGAIN; });
}

inline bool is_efa(const Node& node) { return node.info->addr_format == FI_ADDR_EFA; }

}  // namespace anyverbs::test
