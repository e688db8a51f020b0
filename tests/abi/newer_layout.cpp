// Compiles only if src/abi/verbs/newer.hpp, and the room that our objects leave to grow, fit the headers in use.
#include <infiniband/verbs.h>

#include "abi/verbs/newer.hpp"
#include "nic/objects/context.hpp"
#include "nic/objects/queue_pair.hpp"

#ifdef NEWEST_HEADERS
using namespace anyverbs;
using Ours = abi::newer::RegionAttributes;

static_assert(sizeof(Ours) == sizeof(ibv_mr_init_attr));
static_assert(offsetof(Ours, length) == offsetof(ibv_mr_init_attr, length));
static_assert(offsetof(Ours, access) == offsetof(ibv_mr_init_attr, access));
static_assert(offsetof(Ours, comp_mask) == offsetof(ibv_mr_init_attr, comp_mask));
static_assert(offsetof(Ours, iova) == offsetof(ibv_mr_init_attr, iova));
static_assert(offsetof(Ours, address) == offsetof(ibv_mr_init_attr, addr));
static_assert(offsetof(Ours, buffer) == offsetof(ibv_mr_init_attr, buf));
static_assert(+Ours::with_iova == +IBV_REG_MR_MASK_IOVA && +Ours::with_address == +IBV_REG_MR_MASK_ADDR &&
              +Ours::with_buffer == +IBV_REG_MR_MASK_BUF);
static_assert(abi::newer::wr_flush_offset == offsetof(ibv_qp_ex, wr_flush));
static_assert(abi::newer::active_speed_ex_offset == offsetof(ibv_port_attr, active_speed_ex));

// The sizes in rdma-core 44, with our spare slots.
static_assert(sizeof(verbs_context) <= 648 + sizeof(nic::ContextHandle::newer_slots));
static_assert(sizeof(ibv_qp_ex) <= 352 + sizeof(nic::QueuePairHandle::newer_slots));
#endif
