// The parts of efadv.h that are newer than rdma-core 44, as a program built with rdma-core 65 passes them.
#pragma once

#include <dlfcn.h>
#include <infiniband/efadv.h>

#include <array>
#include <cstdint>
#include <string>

#include "support/deadline.hpp"

namespace anyverbs::test::newer {

inline constexpr std::uint32_t can_write = 1U << 3U;
inline constexpr std::uint32_t can_receive_unsolicited = 1U << 4U;
inline constexpr std::uint16_t unsolicited_write_receive = 1;
inline constexpr std::uint16_t inline_write = 2;
inline constexpr std::uint64_t with_is_unsolicited = 1U << 1U;

struct QpAttributes {
    std::uint64_t comp_mask = 0;
    std::uint32_t driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD;
    std::uint16_t flags = 0;
    std::uint8_t service_level = 0;
    std::uint8_t reserved = 0;
    std::uint64_t wr_flags = 0;
    std::uint64_t unknown = 0;  // Past the end in every release so far.
};

struct Cq {
    std::uint64_t comp_mask;
    int (*read_source_gid)(efadv_cq*, ibv_gid*);
    bool (*is_unsolicited)(efadv_cq*);
};

struct MrAttributes {
    std::uint64_t comp_mask;
    std::uint16_t validity;
    std::array<std::uint16_t, 3> interconnects;
};

struct Ring {
    std::uint64_t comp_mask;
    std::uint8_t* buffer;
    std::uint32_t entry_size;
    std::uint32_t num_entries;
    std::uint32_t* doorbell;
    std::uint32_t max_batch;  // Not of a completion queue.
    std::uint16_t caps;
};

// The system's libraries may be too old to link these.
template <class Result = int, class... Arguments>
Result call(const char* name, const char* version, Arguments... arguments) {
    void* const entry = dlvsym(RTLD_DEFAULT, name, version);
    if (entry == nullptr) give_up(std::string("no library has ") + name);
    return reinterpret_cast<Result (*)(Arguments...)>(entry)(arguments...);
}

}  // namespace anyverbs::test::newer
