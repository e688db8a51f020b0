// The inline functions of verbs.h call through pointers in our objects. Each file fills in the ones that it defines.
#pragma once

#include <infiniband/verbs.h>

namespace anyverbs::nic {
class CompletionQueue;
class QueuePair;
}  // namespace anyverbs::nic

namespace anyverbs::abi {

void install_device_operations(verbs_context& context) noexcept;
void install_memory_operations(verbs_context& context) noexcept;
void install_completion_operations(verbs_context& context) noexcept;
void install_queue_operations(verbs_context& context) noexcept;
void install_ethernet_operations(verbs_context& context) noexcept;
void install_work_builders(nic::QueuePair& queue_pair) noexcept;
void install_mlx5_builders(nic::QueuePair& queue_pair) noexcept;
void install_efa_setters(nic::QueuePair& queue_pair) noexcept;
void install_efa_readers(nic::CompletionQueue& queue, std::uint64_t wc_flags) noexcept;
// For a reader whose bit was not in wc_flags. All later extended polls of the queue fail.
void read_unasked(nic::CompletionQueue& queue, const char* reader, const char* flag) noexcept;

// These do nothing without --check. The first three wrap the data path, to look at handles and to print findings.
void install_checks(ibv_context& context) noexcept;
void install_checks(ibv_qp_ex& qp) noexcept;
void install_checks(ibv_cq_ex& cq) noexcept;
// The functions in an extended handle would otherwise reach what is gone.
void guard_destroyed(ibv_qp* qp) noexcept;
void guard_destroyed(ibv_cq* cq) noexcept;
// Between ibv_start_poll and ibv_end_poll a card's library holds a lock, which these calls would wait for.
void check_not_polling(const ibv_qp& qp, const char* call) noexcept;
// False leaves EINVAL in errno.
bool is_usable(const void* handle, const char* call) noexcept;

}  // namespace anyverbs::abi
