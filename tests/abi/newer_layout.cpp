// Compiles only if each newer.hpp, and the room that our objects leave to grow, fit the headers in use.
#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

#include "abi/efa/newer.hpp"
#include "abi/mlx5/newer.hpp"
#include "abi/verbs/newer.hpp"
#include "api/newer.hpp"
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

static_assert(abi::newer::with_blue_flame == MLX5DV_CONTEXT_FLAGS_BLUEFLAME);
static_assert(abi::newer::mask_dc_read_depth == MLX5DV_CONTEXT_MASK_MAX_DC_RD_ATOM);
static_assert(abi::newer::dc_read_depth_offset == offsetof(mlx5dv_context, max_dc_rd_atom));
static_assert(abi::newer::dc_read_depth_offset + 8 == offsetof(mlx5dv_context, max_dc_init_rd_atom));

#define SAME_FIELD(ours, theirs, field)                                           \
    static_assert(sizeof(abi::newer::ours) == sizeof(theirs) &&                   \
                  offsetof(abi::newer::ours, field) == offsetof(theirs, field) && \
                  sizeof(abi::newer::ours::field) == sizeof(theirs::field))
SAME_FIELD(EfaDevice, efadv_device_attr, max_sq_wr);
SAME_FIELD(EfaDevice, efadv_device_attr, max_rq_wr);
SAME_FIELD(EfaDevice, efadv_device_attr, max_sq_sge);
SAME_FIELD(EfaDevice, efadv_device_attr, max_rq_sge);
SAME_FIELD(EfaDevice, efadv_device_attr, inline_buf_size);
SAME_FIELD(EfaDevice, efadv_device_attr, inline_buf_size_ex);
SAME_FIELD(EfaDevice, efadv_device_attr, device_caps);
SAME_FIELD(EfaDevice, efadv_device_attr, max_rdma_size);
SAME_FIELD(EfaAddress, efadv_ah_attr, ahn);
SAME_FIELD(EfaRegion, efadv_mr_attr, ic_id_validity);
SAME_FIELD(EfaQueuePair, efadv_qp_init_attr, driver_qp_type);
SAME_FIELD(EfaQueuePair, efadv_qp_init_attr, flags);
SAME_FIELD(EfaQueuePair, efadv_qp_init_attr, sl);
SAME_FIELD(EfaQueuePair, efadv_qp_init_attr, reserved);
SAME_FIELD(EfaQueuePair, efadv_qp_init_attr, wr_flags);
SAME_FIELD(EfaSetters, efadv_qp, wr_set_processing_hints);
SAME_FIELD(EfaCompletionQueue, efadv_cq_init_attr, wc_flags);
SAME_FIELD(EfaCompletionQueue, efadv_cq_init_attr, flags);
SAME_FIELD(EfaCompletionQueue, efadv_cq_init_attr, ext_mem_dmabuf);
SAME_FIELD(EfaReaders, efadv_cq, wc_read_sgid);
SAME_FIELD(EfaReaders, efadv_cq, wc_is_unsolicited);
SAME_FIELD(EfaSendDepth, efadv_sq_depth_attr, flags);
SAME_FIELD(EfaSendDepth, efadv_sq_depth_attr, max_send_sge);
SAME_FIELD(EfaSendDepth, efadv_sq_depth_attr, max_rdma_sge);
SAME_FIELD(EfaSendDepth, efadv_sq_depth_attr, max_inline_data);
SAME_FIELD(EfaReceiveDepth, efadv_rq_depth_attr, max_recv_sge);
SAME_FIELD(EfaWorkRing, efadv_wq_attr, doorbell);
SAME_FIELD(EfaWorkRing, efadv_wq_attr, caps);
SAME_FIELD(EfaCompletionRing, efadv_cq_attr, num_entries);
SAME_FIELD(EfaCompletionRing, efadv_cq_attr, doorbell);
SAME_FIELD(EfaCounter, efadv_comp_cntr_init_attr, comp_cntr_ext_mem);
SAME_FIELD(EfaCounter, efadv_comp_cntr_init_attr, err_cntr_ext_mem);
SAME_FIELD(EfaCounter::Place, efadv_memory_location, type);
SAME_FIELD(CounterLimits, ibv_comp_cntr_caps, supported_qp_attach_ops);
SAME_FIELD(CounterAttributes, ibv_comp_cntr_init_attr, flags);
SAME_FIELD(CounterAttachment, ibv_qp_attach_comp_cntr_attr, op_mask);
static_assert(sizeof(nic::CounterHandle) == sizeof(ibv_comp_cntr));
static_assert(1U << static_cast<int>(nic::Counted::remote_write) == IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE);
static_assert(+abi::newer::EfaDevice::counters == +EFADV_DEVICE_ATTR_CAPS_COMP_CNTR);
static_assert(+abi::newer::EfaDevice::write == +EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE);
static_assert(+abi::newer::EfaDevice::unsolicited_write == +EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV);
static_assert(+abi::newer::EfaCompletionQueue::unsolicited == +EFADV_WC_EX_WITH_IS_UNSOLICITED);
static_assert(+abi::newer::EfaDevice::completions_in_dma_buf == +EFADV_DEVICE_ATTR_CAPS_CQ_WITH_EXT_MEM_DMABUF);
static_assert(+Ours::with_fd == +IBV_REG_MR_MASK_FD && +Ours::with_fd_offset == +IBV_REG_MR_MASK_FD_OFFSET);
static_assert(offsetof(Ours, fd_offset) == offsetof(ibv_mr_init_attr, fd_offset));

// What the C++ API passes to a libefa that is newer than its headers.
namespace api = detail::newer;
static_assert(api::efa_can_count == EFADV_DEVICE_ATTR_CAPS_COMP_CNTR);
static_assert(offsetof(api::EfaWorkRing, max_batch) == offsetof(efadv_wq_attr, max_batch));
static_assert(offsetof(api::EfaCompletionRing, num_entries) == offsetof(efadv_cq_attr, num_entries));
static_assert(sizeof(api::EfaRingPlace) == sizeof(efadv_cq_init_attr::ext_mem_dmabuf));
static_assert(sizeof(api::EfaCounterAttributes) == sizeof(efadv_comp_cntr_init_attr));
static_assert(offsetof(api::EfaCounterAttributes::Place, type) == offsetof(efadv_memory_location, type));
static_assert(sizeof(api::EfaRegionAttributes) == sizeof(efadv_mr_attr));

// The sizes in rdma-core 44, with our spare slots.
static_assert(sizeof(verbs_context) <= 648 + sizeof(nic::ContextHandle::newer_slots));
static_assert(sizeof(ibv_qp_ex) <= 352 + sizeof(nic::QueuePairHandle::newer_slots));
#endif
