// How a vendor's formats and rings take part in a queue pair's work.
#pragma once

#include <cstddef>
#include <cstdint>

#include "nic/memory/io_vector.hpp"
#include "nic/protocol/work.hpp"
#include "nic/queues/receive_queue.hpp"

namespace anyverbs::nic {

class QpContext;

// Send WQEs in a vendor's format. Each lies at work.data().
class WqeFormat {
public:
    [[nodiscard]] virtual std::uint32_t length_of(const std::byte* wqe) const noexcept = 0;
    // Fills in the work. A malformed WQE is explained, and gives work that fails in its turn.
    virtual void read(Work& work, const QpContext& owner) const noexcept = 0;
    // The opcode that the work has, or would have, in a WQE.
    [[nodiscard]] virtual std::uint8_t opcode_of(const Work& work) const noexcept = 0;
    // As KeyTable::resolve(), for its data segments.
    virtual bool resolve(Work& work, const QpContext& owner, std::uint32_t access, std::uint32_t offset,
                         std::uint32_t length, IoVector& iov) const noexcept = 0;
    // Those of its data segments that are not inline. Gives their count, which is below max_sge_count.
    virtual std::uint32_t list_buffers(const Work& work, ibv_sge* list) const noexcept = 0;
    // These two explain a failure. The second needs all workers.
    virtual bool copy(Work& work, const QpContext& owner, std::uint32_t offset,
                      std::uint32_t length) const noexcept = 0;
    virtual bool configure_key(const Work& work, const QpContext& owner) const noexcept = 0;

protected:
    ~WqeFormat() = default;
};

// The rings of a queue pair, to which the program writes work itself.
class WorkSource {
public:
    virtual ~WorkSource() = default;

    [[nodiscard]] virtual ReceiveSource& receives() noexcept = 0;
    // Takes all that the doorbell record announces as rung.
    virtual void read_record() noexcept = 0;
    // Moves rung WQEs to the send queue, where `outstanding` are unfinished, as far as it has room. False if none.
    virtual bool fetch(std::uint32_t outstanding) noexcept = 0;
    // The program has announced WQEs that have not been fetched, so the library has nowhere to write.
    [[nodiscard]] virtual bool is_busy() const noexcept = 0;
    // For work that the library has posted.
    virtual void show(Work& work) noexcept = 0;
    // For a queue pair that has been reset, and for one that takes no more work.
    virtual void rewind() noexcept = 0;
    virtual void close() noexcept = 0;
};

}  // namespace anyverbs::nic
