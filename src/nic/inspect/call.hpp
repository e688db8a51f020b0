// The control call that a thread is in: what it is about, and what inspection makes of it.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "nic/base/refusal.hpp"

struct mlx5dv_mkey;

namespace anyverbs::nic {

class Device;

template <class T, class... Candidates>
concept one_of = (std::is_same_v<std::remove_const_t<T>, Candidates> || ...);
template <class T>
concept VerbsHandle =
    one_of<T, ibv_context, ibv_pd, ibv_mr, ibv_mw, ibv_cq, ibv_cq_ex, ibv_qp, ibv_srq, ibv_ah, ibv_comp_channel,
           ibv_xrcd, ibv_td, ibv_dm, ibv_flow, ibv_counters, ibv_wq, ibv_rwq_ind_table, mlx5dv_mkey>;

// Without the control lock. Under --check, refuses a handle that is destroyed, or was never ours.
void vet_handle(const void* handle, const char* name);

// All of it without the control lock.
class Call {
public:
    explicit Call(const char* name) noexcept;
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call();

    // Refuses if a fault rule says so.
    void begin() const;
    // The first handle that a call looks at is what it is about. This too may refuse.
    template <VerbsHandle Handle>
    static void meet(const Handle* handle, const char* name) {
        vet_handle(handle, name);
        if constexpr (one_of<Handle, ibv_context>) {
            concern(handle);
        } else if constexpr (one_of<Handle, ibv_qp>) {
            concern(handle->context, "qp", handle->qp_num, handle);
        } else if constexpr (one_of<Handle, ibv_mr>) {
            concern(handle->context, "lkey", handle->lkey);
        } else if constexpr (one_of<Handle, ibv_srq>) {
            concern(handle->context, "srq", handle->handle);
        } else if constexpr (one_of<Handle, ibv_wq>) {
            concern(handle->context, "wq", handle->wq_num);
        } else if constexpr (one_of<Handle, ibv_cq>) {
            concern(handle->context, "cq", handle->handle);
        } else if constexpr (!one_of<Handle, mlx5dv_mkey>) {
            concern(handle->context);
        }
    }
    static void concern(ibv_device* device);

    void succeeded() const noexcept;
    // Explains it, now or later, and gives back the code.
    int refused(int code, std::string_view cause, bool over_limit = false) const noexcept;

    // Of the call that the program itself made, or "".
    static std::string_view outermost_name() noexcept;

private:
    static void concern(const ibv_context* context, const char* noun = nullptr, std::uint32_t number = 0,
                        const ibv_qp* qp = nullptr);
    void offer_to_rules(ibv_device* device, const ibv_qp* qp);
    void keep_watch(bool for_a_hang) const noexcept;

    const char* name_;
    Call* outer_;
    const ibv_context* context_ = nullptr;
    const ibv_device* device_ = nullptr;
    const char* noun_ = nullptr;
    std::uint32_t number_ = 0;
};

}  // namespace anyverbs::nic
