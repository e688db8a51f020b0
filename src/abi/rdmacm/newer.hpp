// What rdma-core added to rdma_cma.h after version 44, under names that do not clash with newer headers.
#pragma once

#include <rdma/rdma_cma.h>

#include <cstdint>

namespace anyverbs::abi::rdmacm {

inline constexpr int event_addrinfo_resolved = 16;
inline constexpr int event_addrinfo_error = 17;
inline constexpr int event_user = 18;

inline constexpr int rai_subnet_administrator = 0x10;

}  // namespace anyverbs::abi::rdmacm

// NOLINTBEGIN(readability-redundant-declaration)
extern "C" {
int rdma_resolve_addrinfo(rdma_cm_id* id, const char* node, const char* service, const rdma_addrinfo* hints);
int rdma_query_addrinfo(rdma_cm_id* id, rdma_addrinfo** info);
int rdma_write_cm_event(rdma_cm_id* id, rdma_cm_event_type event, int status, std::uint64_t arg);
}
// NOLINTEND(readability-redundant-declaration)
