// The scale measurements, and the few verbs objects that they share.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "support.hpp"

namespace anyverbs::bench {

struct MeshShape {
    std::size_t processes;
    std::size_t queue_pairs_per_peer;
    std::chrono::milliseconds idle_time;
};

struct PageLoad {
    bool reads;
    std::array<std::size_t, 2> cpus;  // Of the requester, and of its target.
    std::size_t passes;
    std::vector<std::pair<std::size_t, std::size_t>> pieces{};  // Offsets and lengths, which together fill the region.

    // Each of these appends to `pieces`. The order of pages is that of `anyverbs bench --cold`.
    void scatter_pages(std::size_t page_bytes, std::size_t region_bytes);
    void add_piece(std::size_t bytes);
};

inline constexpr std::size_t max_mesh_processes = 128;
inline constexpr std::uint32_t queue_depth = 16;

// Connects every process to every other, fills each queue once with checked messages, then measures them idle.
void measure_mesh(const MeshShape& shape);
// Rounds in which every process sends one checked message to every other, and polls without a pause until its own
// have all come and gone.
void measure_all_to_all(std::size_t processes, std::size_t rounds);
// One thread on each CPU, with queues of its own. The traffic is "local", "send" or "write".
void measure_threads(std::string_view traffic, const std::vector<std::size_t>& cpus);
// The processor time of one operation, in a process that has `count` of what that kind names.
void measure_growth(std::string_view kind, std::size_t count);
void measure_pages(const PageLoad& load);
void measure_registration(std::size_t bytes);
// Throws unless creation past each limit is refused and the device still works afterwards.
void check_limits();

struct Release {
    void operator()(ibv_device** list) const { ibv_free_device_list(list); }
    void operator()(ibv_context* context) const { ibv_close_device(context); }
    void operator()(ibv_pd* pd) const { ibv_dealloc_pd(pd); }
    void operator()(ibv_mr* mr) const { ibv_dereg_mr(mr); }
    void operator()(ibv_cq* cq) const { ibv_destroy_cq(cq); }
    void operator()(ibv_qp* qp) const { ibv_destroy_qp(qp); }
    void operator()(ibv_srq* srq) const { ibv_destroy_srq(srq); }
    void operator()(ibv_ah* ah) const { ibv_destroy_ah(ah); }
};

template <typename T>
using Owned = std::unique_ptr<T, Release>;

template <typename T>
Owned<T> own(T* object, const char* call) {
    require(object != nullptr, call);
    return Owned<T>(object);
}

// For the calls that return an errno value.
inline void check(int error, const char* call) {
    if (error != 0) throw std::system_error(error, std::generic_category(), call);
}

inline constexpr std::uint8_t port = 1;

struct Address {
    ibv_gid gid;
    std::uint16_t lid;
    std::uint32_t qp_number;
};

struct Card {
    Address address;
    ibv_mr memory;
};

struct Device {
    // Opens the first one.
    Device() {
        int count = 0;
        const auto list = own(ibv_get_device_list(&count), "ibv_get_device_list");
        if (count == 0) throw std::runtime_error("there is no RDMA device; start this program with `anyverbs run --`");
        context = own(ibv_open_device(*list), "ibv_open_device");
        pd = own(ibv_alloc_pd(context.get()), "ibv_alloc_pd");
        check(ibv_query_port(context.get(), port, &link), "ibv_query_port");
        require(ibv_query_gid(context.get(), port, 0, &gid) == 0, "ibv_query_gid");
    }
    [[nodiscard]] Address address_of(const ibv_qp* qp) const { return {gid, link.lid, qp->qp_num}; }

    Owned<ibv_context> context;
    Owned<ibv_pd> pd;
    ibv_port_attr link{};
    ibv_gid gid{};
};

// One page of a memfd, which peers can map.
class SharedFile {
public:
    SharedFile() : file_(memfd_create("bench", 0)) {
        require(file_ >= 0 && ftruncate(file_, size) == 0, "memfd_create");
        page_ = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
        require(page_ != MAP_FAILED, "mmap");
    }
    SharedFile(const SharedFile&) = delete;
    SharedFile& operator=(const SharedFile&) = delete;
    ~SharedFile() {
        munmap(page_, size);
        close(file_);
    }
    [[nodiscard]] void* data() const { return page_; }
    [[nodiscard]] static std::size_t bytes() { return size; }

private:
    static constexpr std::size_t size = 4096;
    int file_;
    void* page_;
};

// A reliable connected queue pair, or null with errno set.
ibv_qp* create_queue_pair(const Device& device, ibv_cq* cq, std::uint32_t depth, std::uint32_t sges);

void connect(ibv_qp* qp, const Address& peer, const ibv_port_attr& link);
// A write or a read has the same offset in `remote`.
void post_one(ibv_qp* qp, ibv_wr_opcode opcode, const ibv_mr& local, const ibv_mr& remote = {}, std::size_t offset = 0,
              std::size_t length = 8);
void post_one_receive(ibv_qp* qp, const ibv_mr& local);
// Takes what is there, up to `most`, and throws at a failure.
std::size_t poll_some(ibv_cq* cq, std::size_t most);
void await_completions(ibv_cq* cq, std::size_t count);

// A "kB" field of /proc/self/status, in bytes.
double status_bytes(std::string_view field, const char* file = "/proc/self/status");

}  // namespace anyverbs::bench
