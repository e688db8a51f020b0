// Domains, memory regions and address vectors.
#include <algorithm>
#include <cstring>

#include "provider/objects.hpp"

namespace anyverbs::provider {
namespace {

constexpr std::uint64_t providers_own_flags = 0xfULL << 60U;  // The layers above us pass hints of their own in these.

// FI_MR_DMABUF and struct fi_mr_dmabuf, which takes the place of the iovec. The 1.17 headers lack them.
constexpr std::uint64_t of_dma_buf = 1ULL << 40U;
struct DmaBuf {
    int fd;
    std::uint64_t offset;
    std::size_t length;
    std::uintptr_t base_address;
};

std::atomic<std::uint32_t> regions_made{0};

fi_ops region_basics = basic_operations<Region>();

int register_region(fid* handle, const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** result) noexcept {
    return guarded([&] {
        constexpr std::uint64_t rights = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
        if ((flags & ~(providers_own_flags | of_dma_buf)) != 0)
            return refuse(FI_EBADFLAGS, "registration takes only FI_MR_DMABUF");
        if (attributes == nullptr || attributes->iov_count != 1 || attributes->offset != 0 ||
            attributes->auth_key_size != 0) {
            return refuse(FI_EINVAL, "a region is one buffer, with no offset and no authorisation key");
        }
        if ((attributes->access & ~(rights | FI_MSG | FI_RMA)) != 0) return refuse(FI_EINVAL, "unknown access bits");

        const std::uint64_t wanted = (attributes->access & rights) != 0 ? attributes->access : FI_SEND | FI_RECV;
        Access access = (wanted & FI_REMOTE_READ) != 0 ? Access::remote_read : Access::none;
        if ((wanted & FI_REMOTE_WRITE) != 0) access = access | Access::remote_write;
        if ((wanted & (FI_RECV | FI_READ)) != 0) access = access | Access::local_write;

        auto& domain = from<Domain>(handle);
        if (domain.origin.is_inherited()) return refuse_inherited();
        auto region = std::make_unique<Region>(FI_CLASS_MR, region_basics, attributes->context);
        // The address tells whose memory it is, so `iface` is not needed.
        if ((flags & of_dma_buf) != 0) {
            const auto& part = *reinterpret_cast<const DmaBuf*>(attributes->mr_iov);
            region->memory = MemoryRegion::from_dmabuf(domain.protection, part.fd, part.offset, part.length,
                                                       part.base_address + part.offset, access);
        } else {
            region->memory =
                MemoryRegion(domain.protection, {attributes->mr_iov->iov_base, attributes->mr_iov->iov_len}, access);
        }
        region->key = region->memory.raw()->rkey;

        const std::lock_guard guard(domain.lock);
        if (domain.free_places.empty()) {
            domain.regions.push_back(nullptr);
            domain.free_places.reserve(domain.regions.capacity());  // So that closing a region cannot fail.
            domain.free_places.push_back(domain.regions.size() - 1);
        }
        domain.handles.insert(static_cast<fid_mr*>(region.get()));
        if (region->memory.as().empty()) ++domain.regions_beyond_cpu;
        const std::uint32_t place = domain.free_places.back();
        domain.free_places.pop_back();
        domain.regions[place] = region.get();
        region->mem_desc = reinterpret_cast<void*>(std::uint64_t{++regions_made | 1U << 31U} << 32U | place);
        region->domain = Use(domain);
        *result = region.release();
        return 0;
    });
}

int register_list(fid* domain, const iovec* buffers, std::size_t count, std::uint64_t access, std::uint64_t offset,
                  std::uint64_t /*key*/, std::uint64_t flags, fid_mr** result, void* context) noexcept {
    const fi_mr_attr attributes{
        .mr_iov = buffers, .iov_count = count, .access = access, .offset = offset, .context = context};
    return register_region(domain, &attributes, flags, result);
}

int register_buffer(fid* domain, const void* start, std::size_t length, std::uint64_t access, std::uint64_t offset,
                    std::uint64_t key, std::uint64_t flags, fid_mr** result, void* context) noexcept {
    const iovec buffer{const_cast<void*>(start), length};
    return register_list(domain, &buffer, 1, access, offset, key, flags, result, context);
}

fi_ops_mr region_operations{sizeof(fi_ops_mr), register_buffer, register_list, register_region};

int insert_addresses(fid_av* handle, const void* addresses, std::size_t count, fi_addr_t* places, std::uint64_t flags,
                     void* context) noexcept {
    if ((flags & ~(FI_MORE | FI_SYNC_ERR)) != 0) return refuse(FI_EBADFLAGS, "only FI_MORE and FI_SYNC_ERR apply");
    int* errors = (flags & FI_SYNC_ERR) != 0 ? static_cast<int*>(context) : nullptr;
    if (count != 0 && (addresses == nullptr || ((flags & FI_SYNC_ERR) != 0 && errors == nullptr))) {
        return refuse(FI_EINVAL, "fi_av_insert needs addresses, and with FI_SYNC_ERR room for their errors");
    }
    auto& vector = static_cast<Vector&>(*handle);
    if (vector.origin.is_inherited()) return refuse_inherited();
    const std::lock_guard guard(vector.domain->lock);
    int inserted = 0;
    for (std::size_t i = 0; i < count; ++i) {
        constexpr std::size_t size = EndpointAddress::serialized_size;
        Peer peer = FI_ADDR_NOTAVAIL;
        const int status = guarded([&] {
            peer = vector.table.insert(EndpointAddress::parse({static_cast<const char*>(addresses) + i * size, size}));
            return 0;
        });
        if (status == 0) ++inserted;
        if (places != nullptr) places[i] = peer;
        if (errors != nullptr) errors[i] = -status;
    }
    return inserted;
}

int remove_addresses(fid_av* handle, fi_addr_t* places, std::size_t count, std::uint64_t flags) noexcept {
    return guarded([&] {
        if (flags != 0) return refuse(FI_EBADFLAGS, "fi_av_remove takes no flags");
        if (places == nullptr && count != 0) return refuse(FI_EINVAL, "fi_av_remove needs addresses");
        auto& vector = static_cast<Vector&>(*handle);
        if (vector.origin.is_inherited()) return refuse_inherited();
        const std::lock_guard guard(vector.domain->lock);
        for (const fi_addr_t place : std::span(places, count)) vector.table.remove(place);
        return 0;
    });
}

int look_up_address(fid_av* handle, fi_addr_t place, void* buffer, std::size_t* size) noexcept {
    return guarded([&] {
        auto& vector = static_cast<Vector&>(*handle);
        if (vector.origin.is_inherited()) return refuse_inherited();
        const std::lock_guard guard(vector.domain->lock);
        const auto bytes = vector.table.address(place).serialize();
        std::copy_n(bytes.begin(), std::min(*size, bytes.size()), static_cast<std::byte*>(buffer));
        *size = bytes.size();
        return 0;
    });
}

const char* print_address(fid_av*, const void* address, char* buffer, std::size_t* size) noexcept {
    const auto print = [&](std::string_view text) { copy_text(text, buffer, std::exchange(*size, text.size() + 1)); };
    try {
        print(to_string(EndpointAddress::parse({address, EndpointAddress::serialized_size})));
    } catch (const std::exception&) {
        print("(not an address)");
    }
    return buffer;
}

fi_ops vector_basics = basic_operations<Vector>();

fi_ops_av vector_operations{
    .size = sizeof(fi_ops_av),
    .insert = insert_addresses,
    .insertsvc = unsupported,
    .insertsym = unsupported,
    .remove = remove_addresses,
    .lookup = look_up_address,
    .straddr = print_address,
    .av_set = unsupported,
};

int open_vector(fid_domain* handle, fi_av_attr* attributes, fid_av** result, void* context) noexcept {
    return guarded([&] {
        if (attributes == nullptr) return refuse(FI_EINVAL, "fi_av_open needs attributes");
        if (attributes->name != nullptr || attributes->rx_ctx_bits != 0 || (attributes->flags & ~FI_SYMMETRIC) != 0) {
            return refuse(FI_ENOSYS, "an address vector cannot be named or asynchronous, or have receive contexts");
        }
        auto& domain = static_cast<Domain&>(*handle);
        if (domain.origin.is_inherited()) return refuse_inherited();
        auto vector = std::make_unique<Vector>(FI_CLASS_AV, vector_basics, context);
        vector->ops = &vector_operations;
        vector->domain = Use(domain);
        vector->table = AddressTable(domain.protection, domain.type);
        if (attributes->type == FI_AV_UNSPEC) attributes->type = FI_AV_TABLE;
        *result = vector.release();
        return 0;
    });
}

// An event queue is accepted, and there is nothing to tell it.
fi_ops domain_basics = basic_operations<Domain>(
    [](fid*, fid* bound, std::uint64_t flags) {
        return bound == nullptr || bound->fclass != FI_CLASS_EQ ? -FI_EINVAL : flags != 0 ? -FI_ENOSYS : 0;
    },
    unsupported, open_efa_table);

fi_ops_domain domain_operations{
    .size = sizeof(fi_ops_domain),
    .av_open = open_vector,
    .cq_open = open_queue,
    .endpoint = open_endpoint,
    .scalable_ep = unsupported,
    .cntr_open = open_counter,
    .poll_open = unsupported,
    .stx_ctx = unsupported,
    .srx_ctx = unsupported,
    .query_atomic = unsupported,
    .query_collective = unsupported,
    .endpoint2 = [](fid_domain* domain, fi_info* info, fid_ep** result, std::uint64_t flags,
                    void* context) { return flags != 0 ? -FI_ENOSYS : open_endpoint(domain, info, result, context); },
};

}  // namespace

Region::~Region() {
    if (!domain) return;
    const std::lock_guard guard(domain->lock);
    const auto place = static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(mem_desc));
    domain->regions[place] = nullptr;
    domain->handles.erase(static_cast<fid_mr*>(this));
    if (memory.as().empty()) --domain->regions_beyond_cpu;
    domain->free_places.push_back(place);
    memory.close();
}

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** result, void* context) noexcept {
    return guarded([&] {
        if (info == nullptr || info->domain_attr == nullptr) return refuse(FI_EINVAL, "fi_domain needs attributes");
        const auto [name, type] = parse_domain_name(info->domain_attr->name);
        const Device device = Device::open(name);
        auto domain = std::make_unique<Domain>(FI_CLASS_DOMAIN, domain_basics, context);
        domain->ops = &domain_operations;
        domain->mr = &region_operations;
        domain->fabric = Use(static_cast<Fabric&>(*fabric));
        domain->type = type;
        domain->limits = endpoint_limits(device, type);
        domain->can_count = detail::efa_can_count(device);
        domain->protection = ProtectionDomain(device);
        domain->lock.needed = info->domain_attr->threading != FI_THREAD_DOMAIN;
        if (domain->lock.needed) locks::BiasedLock::enable_bias();
        *result = domain.release();
        return 0;
    });
}

}  // namespace anyverbs::provider
