// Domains, regions, windows, device memory and buffers.

#include <infiniband/verbs.h>

#include <cstring>

#include "abi/entry.hpp"
#include "abi/verbs/newer.hpp"
#include "abi/verbs/objects.hpp"
#include "abi/verbs/operations.hpp"
#include "nic/objects/memory_objects.hpp"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

using namespace anyverbs;
using namespace anyverbs::abi;

namespace {

ibv_mr* register_memory(ibv_pd* pd, void* address, std::size_t length, std::uint64_t iova, unsigned access) {
    return &make<nic::MemoryRegion>(domain_of(pd), nic::Registration{nic::address_of(address), length, iova, access})
                .handle;
}

ibv_mr* register_dma_buf(ibv_pd* pd, const nic::DmaBufPart& part, std::uint64_t iova, int access) {
    return &make<nic::MemoryRegion>(domain_of(pd), part, iova, static_cast<std::uint32_t>(access)).handle;
}

ibv_dm* alloc_dm(ibv_context* context, ibv_alloc_dm_attr* attributes) {
    return returning_pointer("ibv_alloc_dm", [&] {
        ibv_dm& memory = make<nic::DeviceMemory>(context_of(context), *given(attributes, "attr")).handle;
        memory.memcpy_to_dm = [](ibv_dm* dm, std::uint64_t offset, const void* from, std::size_t length) {
            return returning_errno("ibv_memcpy_to_dm", [&] {
                std::memcpy(nic::DeviceMemory::from(dm).words(offset, length), from, length);
            });
        };
        memory.memcpy_from_dm = [](void* to, ibv_dm* dm, std::uint64_t offset, std::size_t length) {
            return returning_errno("ibv_memcpy_from_dm",
                                   [&] { std::memcpy(to, nic::DeviceMemory::from(dm).words(offset, length), length); });
        };
        return &memory;
    });
}

}  // namespace

void abi::install_memory_operations(verbs_context& context) noexcept {
    context.alloc_td = [](ibv_context* owner, ibv_td_init_attr* attributes) {
        return create<nic::ThreadDomain>("ibv_alloc_td", owner, attributes);
    };
    context.dealloc_td = [](ibv_td* td) { return destroy<nic::ThreadDomain>("ibv_dealloc_td", td); };
    context.alloc_parent_domain = [](ibv_context* owner, ibv_parent_domain_init_attr* attributes) {
        return create<nic::ProtectionDomain>("ibv_alloc_parent_domain", owner, attributes);
    };
    context.open_xrcd = [](ibv_context* owner, ibv_xrcd_init_attr* attributes) {
        return create<nic::XrcDomain>("ibv_open_xrcd", owner, attributes);
    };
    context.close_xrcd = [](ibv_xrcd* xrcd) { return destroy<nic::XrcDomain>("ibv_close_xrcd", xrcd); };

    context.alloc_null_mr = [](ibv_pd* pd) {
        return returning_pointer("ibv_alloc_null_mr", [&] { return &make<nic::MemoryRegion>(domain_of(pd)).handle; });
    };
    context.advise_mr = [](ibv_pd* pd, ibv_advise_mr_advice advice, std::uint32_t flags, ibv_sge* list,
                           std::uint32_t count) {
        return returning_errno("ibv_advise_mr", [&] {
            nic::MemoryRegion::advise(domain_of(pd), advice, flags, {given(list, "sg_list"), count});
        });
    };

    context.alloc_dm = alloc_dm;
    context.free_dm = [](ibv_dm* dm) { return destroy<nic::DeviceMemory>("ibv_free_dm", dm); };
    context.reg_dm_mr = [](ibv_pd* pd, ibv_dm* dm, std::uint64_t offset, std::size_t length, unsigned access) {
        return returning_pointer("ibv_reg_dm_mr", [&] {
            return &make<nic::MemoryRegion>(domain_of(pd), nic::DeviceMemory::from(given(dm, "dm")), offset, length,
                                            access)
                        .handle;
        });
    };

    context.context.ops.alloc_mw = [](ibv_pd* pd, ibv_mw_type type) {
        return returning_pointer("ibv_alloc_mw", [&] { return &make<nic::MemoryWindow>(domain_of(pd), type).handle; });
    };
    context.context.ops.dealloc_mw = [](ibv_mw* mw) { return destroy<nic::MemoryWindow>("ibv_dealloc_mw", mw); };
}

extern "C" {

ibv_pd* ibv_alloc_pd(ibv_context* context) {
    return returning_pointer(__func__, [&] { return &make<nic::ProtectionDomain>(context_of(context)).handle; });
}

int ibv_dealloc_pd(ibv_pd* pd) { return destroy<nic::ProtectionDomain>(__func__, pd); }

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, std::size_t length, std::uint64_t iova, unsigned access) {
    return returning_pointer("ibv_reg_mr", [&] { return register_memory(pd, addr, length, iova, access); });
}

ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* addr, std::size_t length, std::uint64_t iova, int access) {
    return ibv_reg_mr_iova2(pd, addr, length, iova, static_cast<unsigned>(access));
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, std::size_t length, int access) {
    return ibv_reg_mr_iova(pd, addr, length, nic::address_of(addr), access);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, std::uint64_t offset, std::size_t length, std::uint64_t iova, int fd,
                          int access) {
    return returning_pointer(__func__, [&] { return register_dma_buf(pd, {fd, offset, length}, iova, access); });
}

int ibv_rereg_mr(ibv_mr* mr, int flags, ibv_pd* pd, void* addr, std::size_t length, int access) {
    int failure = IBV_REREG_MR_ERR_INPUT;  // Only this code promises that the old region still works.
    const int error = returning_errno(__func__, [&] {
        if (nic::MemoryRegion::from(given(mr, "mr")).is_null())
            nic::refuse(EINVAL, "the null region cannot be changed");
        if ((flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) != 0) nic::refuse(EINVAL, "flags {:#x} have unknown bits", flags);
        if ((flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0 && (addr == nullptr || length == 0))
            nic::refuse(EINVAL, "IBV_REREG_MR_CHANGE_TRANSLATION needs an address and a length");
        if (access != 0 && (flags & IBV_REREG_MR_CHANGE_ACCESS) == 0)
            nic::refuse(EINVAL, "access is given without IBV_REREG_MR_CHANGE_ACCESS");
        failure = IBV_REREG_MR_ERR_CMD;
        undamaged<nic::MemoryRegion>(mr, "mr").reregister(
            flags, (flags & IBV_REREG_MR_CHANGE_PD) != 0 ? &domain_of(pd) : nullptr, nic::address_of(addr), length,
            static_cast<unsigned>(access));
    });
    return error != 0 ? failure : 0;
}

int ibv_dereg_mr(ibv_mr* mr) { return destroy<nic::MemoryRegion>(__func__, mr); }

}  // extern "C"

ANYVERBS_NEWER_ENTRY(void*, ibv_alloc_buf, (ibv_pd * pd, std::size_t size, nic::Buffer** buffer)) {
    return returning_pointer("ibv_alloc_buf", [&]() -> void* {
        nic::Buffer*& result = *given(buffer, "buf");
        result = &make<nic::Buffer>(domain_of(pd), size);
        return result->data();
    });
}

ANYVERBS_NEWER_ENTRY(void, ibv_free_buf, (nic::Buffer * buffer)) {
    returning_errno("ibv_free_buf", [&] { given(buffer, "buf")->destroy(); });
}

ANYVERBS_NEWER_ENTRY(int, ibv_export_buf_dmabuf_fd, (nic::Buffer * buffer)) {
    return returning_minus_one("ibv_export_buf_dmabuf_fd", [&] {
        given(buffer, "buf");
        nic::refuse(ENODATA, "the buffer is ordinary memory. Only a confidential VM makes one from a dma-buf");
    });
}

ANYVERBS_NEWER_ENTRY(ibv_mr*, ibv_reg_mr_ex, (ibv_pd * pd, const newer::RegionAttributes* attributes)) {
    using Wanted = newer::RegionAttributes;
    return returning_pointer("ibv_reg_mr_ex", [&] {
        const Wanted& wanted = *given(attributes, "mr_init_attr");
        if (const auto has = [&](std::uint64_t bits) { return (wanted.comp_mask & bits) != 0; };
            has(Wanted::with_fd) ? has(Wanted::with_address | Wanted::with_buffer) : has(Wanted::with_fd_offset))
            nic::refuse(EINVAL, "comp_mask {:#x} must name either a descriptor, with its offset, or an address",
                        wanted.comp_mask);
        constexpr std::uint64_t of_file = Wanted::with_iova | Wanted::with_fd | Wanted::with_fd_offset;
        if (const auto others = wanted.comp_mask & ~(of_file | Wanted::with_address | Wanted::with_buffer))
            nic::refuse(EOPNOTSUPP, "comp_mask bits {:#x} are not supported: there is no DMA handle", others);
        if ((wanted.comp_mask & Wanted::with_fd) != 0) {
            if (wanted.comp_mask != of_file)
                nic::refuse(EINVAL, "a descriptor needs IBV_REG_MR_MASK_FD_OFFSET and IBV_REG_MR_MASK_IOVA");
            return register_dma_buf(pd, {wanted.fd, wanted.fd_offset, wanted.length}, wanted.iova, wanted.access);
        }
        if ((wanted.comp_mask & Wanted::with_address) == 0) nic::refuse(EINVAL, "comp_mask lacks IBV_REG_MR_MASK_ADDR");
        const std::uint64_t address = nic::address_of(wanted.address);
        if ((wanted.comp_mask & Wanted::with_buffer) != 0) {
            static_cast<nic::Buffer*>(given(wanted.buffer, "buf"))->check_holds(domain_of(pd), address, wanted.length);
        }
        return register_memory(pd, wanted.address, wanted.length,
                               (wanted.comp_mask & Wanted::with_iova) != 0 ? wanted.iova : address,
                               static_cast<unsigned>(wanted.access));
    });
}

ANYVERBS_NEWER_ENTRY(ibv_mr*, ibv_reg_buf_mr,
                     (ibv_pd * pd, nic::Buffer* buffer, void* address, std::size_t length, int access)) {
    using Wanted = newer::RegionAttributes;
    const Wanted wanted{.length = length,
                        .access = access,
                        .comp_mask = Wanted::with_address | Wanted::with_buffer,
                        .address = address,
                        .buffer = buffer};
    return anyverbs_ibv_reg_mr_ex(pd, &wanted);
}
