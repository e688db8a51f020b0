#include "support/device.hpp"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <cstring>
#include <string>

#include "support/hosts.hpp"
#include "support/processes.hpp"

void PrintTo(ibv_wc_status status, std::ostream* out) { *out << ibv_wc_status_str(status); }
void PrintTo(ibv_event_type type, std::ostream* out) { *out << ibv_event_type_str(type); }

namespace anyverbs::test {
namespace {

void destroyed(int result, const char* call) { EXPECT_EQ(result, 0) << call; }

Owned<ibv_context> open_device(int index) {
    int count = 0;
    const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(&count), ibv_free_device_list);
    if (list && index == 0 && !chosen_device().empty()) {
        while (index < count && ibv_get_device_name(list.get()[index]) != chosen_device()) ++index;
    }
    if (!list || index >= count) {
        give_up("there is no RDMA device " + std::to_string(index) + "; start the tests with `anyverbs run`");
    }
    return own(ibv_open_device(list.get()[index]));
}

int choose_gid(ibv_context* context, int table_length) {
    in6_addr ipv6{};
    const bool wants_ipv6 = has_two_hosts() && inet_pton(AF_INET6, own_address().c_str(), &ipv6) == 1;
    for (int index = 0; index < table_length; ++index) {
        ibv_gid_entry entry{};
        in6_addr address{};
        if (ibv_query_gid_ex(context, port_number, static_cast<std::uint32_t>(index), &entry, 0) == 0) {
            std::memcpy(&address, &entry.gid, sizeof address);
            const bool fits = wants_ipv6 ? IN6_ARE_ADDR_EQUAL(&address, &ipv6) : IN6_IS_ADDR_V4MAPPED(&address);
            if (entry.gid_type == IBV_GID_TYPE_ROCE_V2 && fits) {
                return index;
            }
        }
    }
    give_up("the port has no RoCEv2 GID with " + (wants_ipv6 ? own_address() : "an IPv4 address"));
}

}  // namespace

void Destroy::operator()(ibv_context* context) const { destroyed(ibv_close_device(context), "ibv_close_device"); }
void Destroy::operator()(ibv_pd* pd) const { destroyed(ibv_dealloc_pd(pd), "ibv_dealloc_pd"); }
void Destroy::operator()(ibv_td* td) const { destroyed(ibv_dealloc_td(td), "ibv_dealloc_td"); }
void Destroy::operator()(ibv_mr* mr) const { destroyed(ibv_dereg_mr(mr), "ibv_dereg_mr"); }
void Destroy::operator()(ibv_mw* mw) const { destroyed(ibv_dealloc_mw(mw), "ibv_dealloc_mw"); }
void Destroy::operator()(ibv_dm* dm) const { destroyed(ibv_free_dm(dm), "ibv_free_dm"); }
void Destroy::operator()(ibv_cq* cq) const { destroyed(ibv_destroy_cq(cq), "ibv_destroy_cq"); }
void Destroy::operator()(ibv_qp* qp) const { destroyed(ibv_destroy_qp(qp), "ibv_destroy_qp"); }
void Destroy::operator()(ibv_srq* srq) const { destroyed(ibv_destroy_srq(srq), "ibv_destroy_srq"); }
void Destroy::operator()(ibv_ah* ah) const { destroyed(ibv_destroy_ah(ah), "ibv_destroy_ah"); }
void Destroy::operator()(ibv_xrcd* xrcd) const { destroyed(ibv_close_xrcd(xrcd), "ibv_close_xrcd"); }
void Destroy::operator()(ibv_flow* flow) const { destroyed(ibv_destroy_flow(flow), "ibv_destroy_flow"); }
void Destroy::operator()(ibv_wq* queue) const { destroyed(ibv_destroy_wq(queue), "ibv_destroy_wq"); }
void Destroy::operator()(ibv_counters* counters) const {
    destroyed(ibv_destroy_counters(counters), "ibv_destroy_counters");
}
void Destroy::operator()(ibv_rwq_ind_table* table) const {
    destroyed(ibv_destroy_rwq_ind_table(table), "ibv_destroy_rwq_ind_table");
}
void Destroy::operator()(ibv_cq_ex* cq) const { (*this)(ibv_cq_ex_to_cq(cq)); }
void Destroy::operator()(ibv_comp_channel* channel) const {
    destroyed(ibv_destroy_comp_channel(channel), "ibv_destroy_comp_channel");
}

Device::Device(int index) : context(open_device(index)), pd(own(ibv_alloc_pd(context.get()))) {
    must(ibv_query_port(context.get(), port_number, &port));
    if (ethernet()) {
        gid_index = choose_gid(context.get(), port.gid_tbl_len);
    }
    must(ibv_query_gid(context.get(), port_number, gid_index, &gid));
}

ibv_ah_attr Device::route_to(const Address& peer, bool global) const {
    ibv_ah_attr route{.dlid = peer.lid, .port_num = port_number};
    if (global || port.link_layer != IBV_LINK_LAYER_INFINIBAND) {
        route.is_global = 1;
        route.grh = {.dgid = peer.gid, .sgid_index = static_cast<std::uint8_t>(gid_index), .hop_limit = 1};
    }
    return route;
}

Owned<ibv_cq> Device::create_cq(int entries, ibv_comp_channel* channel) const {
    return own(ibv_create_cq(context.get(), entries, nullptr, channel, 0));
}

Owned<ibv_mr> Device::enrol(Bytes bytes, unsigned access, Here here) const {
    return own(ibv_reg_mr(pd.get(), bytes.data(), bytes.size(), access), here);
}

ibv_async_event Device::next_event(Here here) const {
    if (!readable_within(patience(), context->async_fd)) {
        give_up("no asynchronous event came", here);
    }
    ibv_async_event event{};
    must(ibv_get_async_event(context.get(), &event), here);
    ibv_ack_async_event(&event);
    return event;
}

const ibv_device_attr_ex& advertised() {
    static const ibv_device_attr_ex attributes = [] {
        const auto query = [] {
            ibv_device_attr_ex queried{};
            must(ibv_query_device_ex(open_device(0).get(), nullptr, &queried));
            return queried;
        };
        if (!has_two_hosts()) return query();
        Child asker(Host::same, [&](Channel& parent) { parent.tell(query()); });
        return asker.channel().hear<ibv_device_attr_ex>();
    }();
    return attributes;
}

ibv_sge piece_of(const ibv_mr* mr, std::size_t offset, std::size_t length) {
    return {reinterpret_cast<std::uintptr_t>(mr->addr) + offset, static_cast<std::uint32_t>(length), mr->lkey};
}

Remote remote_of(const ibv_mr* mr) { return {reinterpret_cast<std::uintptr_t>(mr->addr), mr->rkey}; }

Region::Region(ibv_pd* pd, std::size_t length, unsigned access, Memory kind)
    : Mapping(length, kind), mr(own(ibv_reg_mr(pd, data(), length, access))) {}

}  // namespace anyverbs::test
