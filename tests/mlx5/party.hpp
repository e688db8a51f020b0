// Queue pairs made through mlx5 direct verbs, and two of them connected across processes.
#pragma once

#include <infiniband/mlx5dv.h>

#include <optional>
#include <vector>

#include "support/endpoint.hpp"

namespace anyverbs::test {

enum class Kind : std::uint8_t { rc, uc, ud, dc };
void PrintTo(Kind kind, std::ostream* out);

inline constexpr std::uint64_t test_dc_key = 0x1122334455667788;

struct Wishes {
    Kind kind = Kind::rc;
    std::uint32_t flags = 0;       // MLX5DV_QP_CREATE_*
    std::uint64_t operations = 0;  // MLX5DV_QP_EX_WITH_*
    std::uint16_t cqe_size = 64;
    bool lent_memory = false;  // Queues lie in a Lender's memory.
    std::optional<mlx5dv_dci_streams> streams;
    Options options;
};

// The arguments of mlx5dv_create_qp.
struct Blueprint {
    ibv_qp* create() { return mlx5dv_create_qp(common.pd->context, &common, &direct); }
    ibv_qp_init_attr_ex common;
    mlx5dv_qp_init_attr direct;
};

// For DC, of the initiator.
Blueprint describe_sender(const Wishes& wishes, ibv_pd* pd, ibv_cq* send_cq, ibv_cq* receive_cq);
Blueprint describe_target(ibv_pd* pd, ibv_cq* cq, ibv_srq* srq, std::uint64_t key = test_dc_key);

// With exactly the attributes that the driver requires on the way up.
Transition dc_transition(mlx5dv_dc_type type, ibv_qp_state state, const Device& device, const Options& options = {});
void bring_up_dc(ibv_qp* qp, mlx5dv_dc_type type, const Device& device, const Options& options = {},
                 ibv_qp_state last = IBV_QPS_RTS, Here here = Here());

// A parent domain whose allocator keeps accounts.
class Lender {
public:
    struct Loan {
        std::uint8_t* start;
        std::size_t size;
        std::size_t alignment;
        std::uint64_t type;
    };

    explicit Lender(const Device& device);
    Lender(const Lender&) = delete;
    Lender& operator=(const Lender&) = delete;
    ~Lender();

    [[nodiscard]] ibv_pd* pd() const { return pd_.get(); }
    [[nodiscard]] const std::vector<Loan>& loans() const { return loans_; }
    [[nodiscard]] bool lent(const void* start, std::size_t size, std::uint64_t type) const;

    int requests = 0;
    int failing_request = -1;
    bool declines = false;  // Answers IBV_ALLOCATOR_USE_DEFAULT.

private:
    void* lend(std::size_t size, std::size_t alignment, std::uint64_t type);
    void take_back(const void* start, std::uint64_t type);

    Mapping arena_{std::size_t{4} * mib};
    std::size_t used_ = 0;
    std::vector<Loan> loans_;
    Owned<ibv_pd> pd_;
};

// With `parent`, in that domain's memory.
Owned<ibv_cq> create_direct_cq(ibv_context* context, std::uint32_t entries, std::uint16_t cqe_size,
                               ibv_comp_channel* channel = nullptr, ibv_pd* parent = nullptr);

// Whom a DC request is for.
struct Destination {
    std::uint32_t number;
    std::uint64_t key = test_dc_key;
    std::uint16_t stream = 0;
};

// An endpoint that posts through the builders. For DC, `qp` is an initiator and `target` receives.
struct Party : Endpoint {
    Party(const Device& on, const Wishes& with, const Lender* lends = nullptr);

    [[nodiscard]] Card card() const { return {device.address(receiver()->qp_num), memory.remote()}; }
    void connect(const Card& to, Here here = Here());
    [[nodiscard]] Owned<ibv_qp> another_target(std::uint64_t key, unsigned access = remote_access) const;

    [[nodiscard]] ibv_qp* receiver() const { return target ? target.get() : qp.get(); }
    [[nodiscard]] ibv_qp_ex* builder() const { return ibv_qp_to_qp_ex(qp.get()); }
    [[nodiscard]] mlx5dv_qp_ex* direct() const { return mlx5dv_qp_ex_from_ibv_qp_ex(builder()); }
    // The bytes that precede the payload in a receive buffer.
    [[nodiscard]] std::size_t prefix() const { return wishes.kind == Kind::ud ? sizeof(ibv_grh) : 0; }

    // Returns the result of ibv_wr_complete. `build` starts with id 0 and the given flags.
    [[nodiscard]] int batch(const std::function<void()>& build, unsigned flags = IBV_SEND_SIGNALED) const;
    // To the peer, unless told otherwise.
    void add(Work work, std::optional<Destination> to = {}) const;
    void post(const Work& work, std::optional<Destination> to = {}, Here here = Here()) const {
        must(batch([&] { add(work, to); }), here);
    }
    ibv_wc run(const Work& work, ibv_wc_status status = IBV_WC_SUCCESS, Here here = Here()) const {
        post(work, {}, here);
        return sent(status, here);
    }
    void barrier(Here here = Here()) const { other->barrier(here); }

    Wishes wishes;
    const Lender* lender;
    Owned<ibv_ah> dc_route;
    Owned<ibv_qp> target;
    Channel* other = nullptr;
};

using Play = std::function<void(Party&)>;
void between(const Wishes& wishes, const Play& first, const Play& second);
// Against a peer that makes no call.
void toward_idle_peer(const Wishes& wishes, const Play& play);
// Two connected parties in one child process.
void in_loopback(const Wishes& wishes, const std::function<void(Party&, Party&)>& play);

}  // namespace anyverbs::test
