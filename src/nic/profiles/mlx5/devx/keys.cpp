// CREATE_MKEY: a region over a UMEM, or an indirect key over other keys.
#include <utility>

#include "nic/objects/memory_objects.hpp"
#include "nic/profiles/mlx5/devx/handlers.hpp"
#include "nic/profiles/mlx5/devx/numbers.hpp"
#include "nic/profiles/mlx5/indirect_key.hpp"

namespace anyverbs::nic::mlx5::devx {
namespace {

enum class AccessMode : std::uint8_t { physical, pages, list, equal_list };

std::uint32_t rights_in(Input key) noexcept {
    return right_in(key, mkc::lw, IBV_ACCESS_LOCAL_WRITE) | right_in(key, mkc::rr, IBV_ACCESS_REMOTE_READ) |
           right_in(key, mkc::rw, IBV_ACCESS_REMOTE_WRITE) | right_in(key, mkc::a, IBV_ACCESS_REMOTE_ATOMIC);
}

Made create_region(ProtectionDomain& domain, Input input, Input key) {
    if (!input.has(create_mkey::mkey_umem_valid))
        refuse(EPERM, "a program cannot name pages by their physical addresses. Set mkey_umem_valid and mkey_umem_id");
    if (key.has(mkc::is_free))
        reject_unsupported(Status::bad_parameter, "free is 1, and a key over a UMEM cannot be made free");
    std::uint32_t access = rights_in(key);
    if ((access & remote_changes) != 0) access |= IBV_ACCESS_LOCAL_WRITE;
    UmemPlace place =
        place_in(domain.context(), input, create_mkey::mkey_umem_id, create_mkey::mkey_umem_offset,
                 {"the key's memory", key.get(mkc::len), 1, (access & IBV_ACCESS_LOCAL_WRITE) != 0, true});
    const Registration registration{place.umem->memory().address() + place.offset, key.get(mkc::len),
                                    key.get(mkc::start_addr), access, place.umem->memory().foreign()};
    if ((registration.address - registration.iova) % page_size() != 0) {
        reject(Status::bad_parameter,
               "start_addr is {:#x}, and must have the same offset in a page as {:#x}, where mkey_umem_offset points",
               registration.iova, registration.address);
    }
    auto& region = Object::create<MemoryRegion>(domain, registration, key.as<std::uint8_t>(mkc::mkey_7_0));
    return {Unfinished<Object>(&region), region.handle.lkey >> 8, {}, std::move(place.umem)};
}

// Its entries may reach far outside their keys, which are checked only where they are used.
Made create_indirect_key(ProtectionDomain& domain, Input input, Input key, bool has_equal_entries) {
    IndirectKey::Plan plan{.tag = key.as<std::uint8_t>(mkc::mkey_7_0),
                           .is_free = key.has(mkc::is_free),
                           .allows_umr = key.has(mkc::umr_en),
                           .max_entries = key.within(mkc::translations_octword_size, 0, 1U << log_most_key_entries),
                           .access = rights_in(key),
                           .start = key.get(mkc::start_addr),
                           .length = key.get(mkc::len)};
    const std::uint32_t count = input.within(create_mkey::translations_octword_actual_size, 0, plan.max_entries);
    if (const std::size_t needed = create_mkey::length + count * klm::length; input.bytes().size() < needed) {
        reject(Status::bad_input_length, "inlen is {}, and the {} entries in translations_octword_actual_size need {}",
               input.bytes().size(), count, needed);
    }
    std::uint64_t held = 0;
    for (std::uint32_t index = 0; index != count; ++index) {
        const Input entry = input.from(create_mkey::length + index * klm::length);
        const std::uint32_t length =
            has_equal_entries ? 1U << key.get(mkc::log_entity_size) : entry.as<std::uint32_t>(klm::byte_count);
        plan.entries.push_back({entry.get(klm::address), entry.as<std::uint32_t>(klm::mkey), length, 0});
        held += length;
    }
    if (!plan.is_free && plan.length > held)
        reject(Status::bad_parameter, "len is {}, and the {} entries hold only {} bytes", plan.length, count, held);
    if (plan.start + plan.length < plan.start)
        reject(Status::bad_parameter, "len {} from start_addr {:#x} runs past the last address", plan.length,
               plan.start);
    auto& made = Object::create<IndirectKey>(domain, plan);
    return {Unfinished<Object>(&made), made.handle.lkey >> 8};
}

}  // namespace

Made create_key(Context& context, Input input) {
    const Input key = input.from(header::context);
    input.require_zero(create_mkey::input_mkey_index, "keys whose number the program chooses");
    key.require_zero(mkc::access_mode_4_2, "keys over device memory or other functions to DevX");
    key.require_zero(mkc::bsf_en, "signatures");
    key.require_zero(mkc::length64, "keys over all addresses");
    const Use<ProtectionDomain> domain = domain_in(context, key, mkc::pd);
    const auto mode = key.as<AccessMode>(mkc::access_mode_1_0);
    if (mode == AccessMode::physical)
        refuse(EPERM, "access_mode_1_0 is 0, and a program cannot use physical addresses");
    return mode == AccessMode::pages ? create_region(*domain, input, key)
                                     : create_indirect_key(*domain, input, key, mode == AccessMode::equal_list);
}

}  // namespace anyverbs::nic::mlx5::devx
