#include "nic/profiles/mlx5/profile.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <memory>

#include "nic/profiles/mlx5/completion_ring.hpp"
#include "nic/profiles/mlx5/indirect_key.hpp"
#include "nic/profiles/mlx5/qp_plan.hpp"
#include "nic/profiles/mlx5/work_rings.hpp"
#include "nic/profiles/mlx5/wqe_format.hpp"
#include "nic/profiles/mlx5/wqe_reader.hpp"
#include "nic/profiles/mlx5/wqe_writer.hpp"
#include "nic/transport/core.hpp"

namespace anyverbs::nic::mlx5 {

namespace {

class Mlx5Profile final : public Profile, private WqeFormat {
public:
    Mlx5Profile() noexcept : Profile(mlx5::caps) {}

    [[nodiscard]] QueuePairPlan plan_queue_pair(const Device& device,
                                                const ibv_qp_init_attr_ex& wanted) const override {
        return mlx5::plan_queue_pair(device, wanted, {});
    }

    [[nodiscard]] EntryFormat plan_entries(EntryFormat wanted) const override {
        const char* variable = std::getenv("MLX5_CQE_SIZE");
        const std::uint64_t size = wanted.size != 0      ? wanted.size
                                   : variable != nullptr ? std::strtoul(variable, nullptr, 10)
                                                         : 64;
        if (size != 64 && size != 128)
            refuse(EINVAL, "{} is {}, and must be 64 or 128", wanted.size != 0 ? "cqe_size" : "MLX5_CQE_SIZE", size);
        if (wanted.padded && size != 128) refuse(EINVAL, "only a cqe_size of 128 can be padded");
        const auto bytes = static_cast<std::uint32_t>(size);
        return {bytes, wanted.padded, wanted.padded ? bytes / 4 : bytes / 2};
    }

    [[nodiscard]] std::uint32_t completion_queue_size(std::uint32_t wanted) const noexcept override {
        return std::bit_ceil(wanted + 1) - 1;
    }
    // The library keeps as many entries again in reserve where it can, and the driver counts them.
    [[nodiscard]] std::uint32_t shared_queue_size(std::uint32_t wanted) const noexcept override {
        return std::bit_ceil((2 * wanted <= caps.max_srq_wr ? 2 * wanted : wanted) + 1) - 1;
    }

    void adapt_address(const Device& device, ibv_ah_attr& address) const override {
        mlx5::adapt_address(device, address);
    }
    void adapt_change(const QpContext& owner, ibv_qp_attr& wanted, int mask) const override {
        mlx5::adapt_change(owner, wanted, mask);
    }
    void adapt_answer(const QpContext& owner, int mask, ibv_qp_attr& current,
                      ibv_qp_init_attr& /*creation*/) const override {
        mlx5::adapt_answer(owner, mask, current);
    }

    [[nodiscard]] const WqeFormat* wqe_format() const noexcept override { return this; }

    std::unique_ptr<WorkSource> place_work_rings(QpContext& owner, const QueueAllocator* allocator) const override {
        if (!RingMemory::is_placed(allocator, QueueMemory::Purpose::queue_pair)) return nullptr;
        return std::make_unique<QueuePairRings>(owner, allocator);
    }

    std::unique_ptr<VendorPart> place_shared_ring(const ReceiveQueue& queue,
                                                  const QueueAllocator* allocator) const override {
        if (!RingMemory::is_placed(allocator, QueueMemory::Purpose::shared_receive_queue)) return nullptr;
        return std::make_unique<SharedRing>(allocator, queue.depth(), queue.max_sge());
    }

    std::unique_ptr<CompletionSink> place_completion_ring(std::uint32_t places, std::uint32_t entry_size,
                                                          const QueueAllocator* allocator) const override {
        if (!RingMemory::is_placed(allocator, QueueMemory::Purpose::completion_queue)) return nullptr;
        return std::make_unique<CompletionRing>(allocator, places, entry_size);
    }

private:
    [[nodiscard]] std::uint32_t length_of(const std::byte* wqe) const noexcept override {
        return std::max(wqe_length(wqe), wqe_unit);
    }
    void read(Work& work, const QpContext& owner) const noexcept override { read_wqe(work, owner); }
    [[nodiscard]] std::uint8_t opcode_of(const Work& work) const noexcept override { return wqe_opcode(work); }
    bool resolve(Work& work, const QpContext& owner, std::uint32_t access, std::uint32_t offset, std::uint32_t length,
                 IoVector& iov) const noexcept override {
        return resolve_segments(work, owner, access, offset, length, iov);
    }
    std::uint32_t list_buffers(const Work& work, ibv_sge* list) const noexcept override {
        return mlx5::list_buffers(work, list);
    }
    bool copy(Work& work, const QpContext& owner, std::uint32_t offset, std::uint32_t length) const noexcept override {
        return run_copy(work, owner, offset, length);
    }
    bool configure_key(const Work& work, const QpContext& owner) const noexcept override {
        return run_umr(owner.core().keys, work.data(), owner.pdn(), owner.number());
    }
};

}  // namespace

const Profile& profile() {
    static const Profile* const made = new Mlx5Profile;
    return *made;
}

}  // namespace anyverbs::nic::mlx5
