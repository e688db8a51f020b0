// DevX: the commands of ConnectX's firmware, and the memory, registers and channels that they name.

#include <cstddef>
#include <span>
#include <vector>

#include "abi/mlx5/objects.hpp"
#include "nic/profiles/mlx5/devx/firmware.hpp"
#include "nic/profiles/mlx5/devx/handlers.hpp"

using namespace anyverbs;
using namespace anyverbs::abi;
using namespace anyverbs::abi::mlx5;
using namespace anyverbs::nic::mlx5;
using devx::AnswerChannel;
using devx::DevxObject;
using devx::Door;
using devx::EventChannel;

namespace {

template <class T, class Handle>
T& object_at(Handle* handle, const char* name) {
    nic::vet_handle(given(handle, name), name);
    T& object = T::from(reinterpret_cast<decltype(T::handle)*>(handle));
    nic::Call::meet(object.context().verbs(), name);
    return object;
}

devx::Command command_of(const void* in, std::size_t inlen, void* out, std::size_t outlen) {
    return {{static_cast<const std::byte*>(given(in, "in")), inlen},
            {static_cast<std::byte*>(given(out, "out")), outlen}};
}

int apply_to(const char* call, Door door, mlx5dv_devx_obj* obj, const void* in, std::size_t inlen, void* out,
             std::size_t outlen) {
    return returning_errno(
        call, [&] { devx::apply(door, object_at<DevxObject>(obj, "obj"), command_of(in, inlen, out, outlen)); });
}

int apply_to(const char* call, Door door, ibv_qp* qp, const void* in, std::size_t inlen, void* out,
             std::size_t outlen) {
    return returning_errno(call, [&] {
        devx::apply(door, on_mlx5(nic::QueuePair::from(given(qp, "qp"))), command_of(in, inlen, out, outlen));
    });
}

mlx5dv_devx_umem* register_umem(ibv_context* context, const void* address, std::size_t size, std::uint32_t access,
                                std::optional<int> dma_buf = {}) {
    nic::PinnedMemory::Source source = nic::PinnedMemory::Pointed{nic::address_of(address), size};
    if (dma_buf) source = nic::DmaBufPart{*dma_buf, nic::address_of(address), size};
    return &make<Umem>(mlx5_context(context), source, access).handle;
}

void subscribe(mlx5dv_devx_event_channel* channel, mlx5dv_devx_obj* obj, std::span<const std::uint16_t> types,
               std::uint64_t cookie, int counter) {
    auto& events = object_at<EventChannel>(channel, "event_channel");
    if (obj == nullptr)
        nic::refuse(EOPNOTSUPP, "only the events of an object can be had. ibv_get_async_event gives those of the port");
    object_at<DevxObject>(obj, "obj").subscribe(events, types, cookie, counter);
}

// For the calls that block, which must stay cancellable.
template <class T, class Handle>
T* channel_to_wait_on(const char* call, Handle* handle, const void* result) {
    T* channel = nullptr;
    returning_errno(call, [&] {
        given(result, "the place for the result");
        channel = &object_at<T>(handle, "the channel");
    });
    return channel;
}

}  // namespace

extern "C" {

int mlx5dv_devx_general_cmd(ibv_context* context, const void* in, std::size_t inlen, void* out, std::size_t outlen) {
    return returning_errno(__func__,
                           [&] { devx::ask_device(mlx5_context(context), command_of(in, inlen, out, outlen)); });
}

mlx5dv_devx_obj* mlx5dv_devx_obj_create(ibv_context* context, const void* in, std::size_t inlen, void* out,
                                        std::size_t outlen) {
    return returning_pointer(__func__, [&] {
        DevxObject& object = devx::create(mlx5_context(context), command_of(in, inlen, out, outlen));
        nic::excuse_probes();
        return reinterpret_cast<mlx5dv_devx_obj*>(&object.handle);
    });
}

int mlx5dv_devx_obj_modify(mlx5dv_devx_obj* obj, const void* in, std::size_t inlen, void* out, std::size_t outlen) {
    return apply_to(__func__, Door::modify, obj, in, inlen, out, outlen);
}

int mlx5dv_devx_obj_query(mlx5dv_devx_obj* obj, const void* in, std::size_t inlen, void* out, std::size_t outlen) {
    return apply_to(__func__, Door::query, obj, in, inlen, out, outlen);
}

int mlx5dv_devx_qp_modify(ibv_qp* qp, const void* in, std::size_t inlen, void* out, std::size_t outlen) {
    return apply_to(__func__, Door::modify, qp, in, inlen, out, outlen);
}

int mlx5dv_devx_qp_query(ibv_qp* qp, const void* in, std::size_t inlen, void* out, std::size_t outlen) {
    return apply_to(__func__, Door::query, qp, in, inlen, out, outlen);
}

int mlx5dv_devx_obj_destroy(mlx5dv_devx_obj* obj) {
    return returning_errno(__func__, [&] { object_at<DevxObject>(obj, "obj").destroy_with_subject(); });
}

mlx5dv_devx_umem* mlx5dv_devx_umem_reg(ibv_context* ctx, void* addr, std::size_t size, std::uint32_t access) {
    return returning_pointer(__func__, [&] { return register_umem(ctx, addr, size, access); });
}

mlx5dv_devx_umem* mlx5dv_devx_umem_reg_ex(ibv_context* ctx, mlx5dv_devx_umem_in* umem_in) {
    return returning_pointer(__func__, [&] {
        const mlx5dv_devx_umem_in& wanted = *given(umem_in, "umem_in");
        if (wanted.comp_mask > MLX5DV_UMEM_MASK_DMABUF)
            nic::refuse(EOPNOTSUPP, "comp_mask {:#x} has unknown bits", wanted.comp_mask);
        if ((wanted.pgsz_bitmap & (2 * nic::page_size() - 1) & ~std::uint64_t{4095}) == 0)
            nic::refuse(EINVAL, "pgsz_bitmap {:#x} must allow the size of the pages, {}", wanted.pgsz_bitmap,
                        nic::page_size());
        return register_umem(ctx, wanted.addr, wanted.size, wanted.access,
                             wanted.comp_mask != 0 ? std::optional(wanted.dmabuf_fd) : std::nullopt);
    });
}

int mlx5dv_devx_umem_dereg(mlx5dv_devx_umem* umem) {
    return returning_errno(__func__, [&] { object_at<Umem>(umem, "umem").destroy(); });
}

// Whether the page is write-combining makes no difference here.
mlx5dv_devx_uar* mlx5dv_devx_alloc_uar(ibv_context* context, std::uint32_t flags) {
    return returning_pointer(__func__, [&] {
        constexpr std::uint32_t not_cached = 1;
        constexpr std::uint32_t dedicated = 1U << 31;
        nic::Context& owner = mlx5_context(context);
        if ((flags & ~(not_cached | dedicated)) != 0) nic::refuse(EOPNOTSUPP, "flags {:#x} have unknown bits", flags);
        return &make<Uar>(owner).handle;
    });
}

void mlx5dv_devx_free_uar(mlx5dv_devx_uar* devx_uar) {
    returning_errno(__func__, [&] { devx::free_uar(object_at<Uar>(devx_uar, "devx_uar")); });
}

int mlx5dv_devx_query_eqn(ibv_context* context, std::uint32_t vector, std::uint32_t* eqn) {
    return returning_errno(__func__, [&] {
        const std::uint32_t vectors = mlx5_context(context).device().caps().completion_vectors;
        if (vector >= vectors) nic::refuse(EINVAL, "vector is {}, and must be 0 to {}", vector, vectors - 1);
        *given(eqn, "eqn") = devx::first_event_queue + vector;
    });
}

mlx5dv_devx_event_channel* mlx5dv_devx_create_event_channel(ibv_context* context,
                                                            mlx5dv_devx_create_event_channel_flags flags) {
    return returning_pointer(__func__, [&] { return &make<EventChannel>(mlx5_context(context), flags).handle; });
}

void mlx5dv_devx_destroy_event_channel(mlx5dv_devx_event_channel* event_channel) {
    returning_errno(__func__, [&] { object_at<EventChannel>(event_channel, "event_channel").destroy(); });
}

// NOLINTNEXTLINE(*-avoid-c-arrays,*-non-const-parameter): as it is declared.
int mlx5dv_devx_subscribe_devx_event(mlx5dv_devx_event_channel* event_channel, mlx5dv_devx_obj* obj,
                                     std::uint16_t events_sz, std::uint16_t events_num[], std::uint64_t cookie) {
    return returning_errno(__func__, [&] {
        constexpr std::size_t most_events = 16;
        const std::size_t count = events_sz / sizeof(std::uint16_t);
        if (events_sz % sizeof(std::uint16_t) != 0 || count == 0 || count > most_events)
            nic::refuse(EINVAL, "events_sz is {}, and must be the size in bytes of 1 to {} numbers", events_sz,
                        most_events);
        subscribe(event_channel, obj, {given(events_num, "events_num"), count}, cookie, -1);
    });
}

int mlx5dv_devx_subscribe_devx_event_fd(mlx5dv_devx_event_channel* event_channel, int fd, mlx5dv_devx_obj* obj,
                                        std::uint16_t event_num) {
    return returning_errno(__func__, [&] {
        if (fd < 0) nic::refuse(EBADF, "fd is {}, and must be an eventfd", fd);
        subscribe(event_channel, obj, {&event_num, 1}, 0, fd);
    });
}

ssize_t mlx5dv_devx_get_event(mlx5dv_devx_event_channel* event_channel, mlx5dv_devx_async_event_hdr* event_data,
                              std::size_t event_resp_len) {
    auto* channel = channel_to_wait_on<EventChannel>(__func__, event_channel, event_data);
    const std::size_t length =
        channel != nullptr ? channel->wait({reinterpret_cast<std::byte*>(event_data), event_resp_len}) : 0;
    return length != 0 ? static_cast<ssize_t>(length) : -1;
}

mlx5dv_devx_cmd_comp* mlx5dv_devx_create_cmd_comp(ibv_context* context) {
    return returning_pointer(__func__, [&] { return &make<AnswerChannel>(mlx5_context(context)).handle; });
}

void mlx5dv_devx_destroy_cmd_comp(mlx5dv_devx_cmd_comp* cmd_comp) {
    returning_errno(__func__, [&] { object_at<AnswerChannel>(cmd_comp, "cmd_comp").destroy(); });
}

int mlx5dv_devx_obj_query_async(mlx5dv_devx_obj* obj, const void* in, std::size_t inlen, std::size_t outlen,
                                std::uint64_t wr_id, mlx5dv_devx_cmd_comp* cmd_comp) {
    return returning_errno(__func__, [&] {
        const auto& object = object_at<DevxObject>(obj, "obj");
        auto& answers = object_at<AnswerChannel>(cmd_comp, "cmd_comp");
        answers.check_same_context(object.context());
        std::vector<std::byte> output(std::min<std::size_t>(outlen, UINT16_MAX + 1));
        try {
            devx::apply(Door::query, object, {{static_cast<const std::byte*>(given(in, "in")), inlen}, output});
        } catch (const nic::Refusal& refusal) {
            if (refusal.code() != EREMOTEIO) throw;
            nic::explain("mlx5dv_devx_obj_query_async: {}", refusal.what());  // The answer has the status.
        }
        answers.add(wr_id, output);
    });
}

int mlx5dv_devx_get_async_cmd_comp(mlx5dv_devx_cmd_comp* cmd_comp, mlx5dv_devx_async_cmd_hdr* cmd_resp,
                                   std::size_t cmd_resp_len) {
    auto* answers = channel_to_wait_on<AnswerChannel>(__func__, cmd_comp, cmd_resp);
    return answers != nullptr ? answers->wait({reinterpret_cast<std::byte*>(cmd_resp), cmd_resp_len}) : errno;
}

}  // extern "C"
