// Our libibverbs, loaded as any program could load it.
#pragma once

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <stdexcept>

#include "cli/installation.hpp"
#include "settings/core_entries.hpp"

namespace anyverbs::cli {

class Verbs {
    void* library_ = dlopen(library_path("libibverbs.so.1").c_str(), RTLD_NOW);

    template <class Function>
    Function* load(const char* name) const {
        void* address = library_ != nullptr ? dlsym(library_, name) : nullptr;
        if (address == nullptr) throw std::runtime_error(dlerror());
        return reinterpret_cast<Function*>(address);
    }

public:
    decltype(&ibv_get_device_list) get_device_list = load<decltype(ibv_get_device_list)>("ibv_get_device_list");
    decltype(&ibv_free_device_list) free_device_list = load<decltype(ibv_free_device_list)>("ibv_free_device_list");
    decltype(&ibv_open_device) open_device = load<decltype(ibv_open_device)>("ibv_open_device");
    decltype(&ibv_close_device) close_device = load<decltype(ibv_close_device)>("ibv_close_device");
    decltype(&ibv_query_device) query_device = load<decltype(ibv_query_device)>("ibv_query_device");
    decltype(&ibv_query_port) query_port = load<decltype(ibv_query_port)>("ibv_query_port");
    decltype(&_ibv_query_gid_ex) query_gid = load<decltype(_ibv_query_gid_ex)>("_ibv_query_gid_ex");
    decltype(&ibv_port_state_str) port_state_str = load<decltype(ibv_port_state_str)>("ibv_port_state_str");
    decltype(&ibv_alloc_pd) alloc_pd = load<decltype(ibv_alloc_pd)>("ibv_alloc_pd");
    decltype(&ibv_create_cq) create_cq = load<decltype(ibv_create_cq)>("ibv_create_cq");
    decltype(&ibv_create_qp) create_qp = load<decltype(ibv_create_qp)>("ibv_create_qp");
    decltype(&ibv_modify_qp) modify_qp = load<decltype(ibv_modify_qp)>("ibv_modify_qp");
    decltype(&anyverbs_last_cause) last_cause = load<decltype(anyverbs_last_cause)>("anyverbs_last_cause");
    decltype(&anyverbs_hold_topology) hold_topology = load<decltype(anyverbs_hold_topology)>("anyverbs_hold_topology");
    decltype(&anyverbs_hand_over_topology) hand_over_topology =
        load<decltype(anyverbs_hand_over_topology)>("anyverbs_hand_over_topology");
};

}  // namespace anyverbs::cli
