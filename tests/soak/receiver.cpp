#include "soak/receiver.hpp"

#include <arpa/inet.h>

#include <cstring>

#include "soak/model.hpp"

namespace anyverbs::soak {

Receiver::Receiver(Lane& lane, unsigned end, Connection& connection, Tally& tally)
    : lane_(lane),
      plan_(lane.plan),
      end_(end),
      connection_(connection),
      tally_(tally),
      is_posted_(plan_.receives),
      arrived_(plan_.operations),
      loss_excused_(plan_.on_wire() && !plan_.reliable()) {
    skip_to_missing_message();
}

void Receiver::post_all() {
    for (std::uint32_t slot = 0; slot < plan_.receives; ++slot) post(slot);
}

void Receiver::post(std::uint32_t slot) {
    is_posted_[slot] = true;
    ++outstanding_;
    connection_.post_receive(slot);
}

void Receiver::skip_to_missing_message() {
    while (next_ < plan_.operations && (arrived_[next_] || !scripted(next_).takes_receive())) ++next_;
}

void Receiver::expect_until(std::uint32_t index) {
    while (next_ < index) {
        if (!loss_excused_) violation(scripted(next_), "its message is lost");
        ++tally_.lost;
        ++heard_;
        ++next_;
        skip_to_missing_message();
    }
}

Operation Receiver::identify(const ibv_wc& completion) {
    const bool has_immediate = (completion.wc_flags & IBV_WC_WITH_IMM) != 0;
    const std::uint32_t index = has_immediate ? ntohl(completion.imm_data) : next_;
    if (index >= plan_.operations) violation("message " + std::to_string(index) + " was never sent");
    const Operation operation = scripted(index);
    // The wire may reorder datagrams, and a message may come after we have given it up.
    const bool late = index < next_ && loss_excused_ && (plan_.type == Type::ud || has_all());
    if (arrived_[index] || (index < next_ && !late)) violation(operation, "its message came twice, or out of order");
    if (!operation.takes_receive() || operation.has_immediate() != has_immediate ||
        completion.opcode != (operation.is_send() ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM))
        violation(operation, "a receive completed with opcode " + std::to_string(completion.opcode));
    if (plan_.ordered()) {
        // UC goes on after a message that it had to drop, as when the sender's memory has gone.
        if (!plan_.reliable() && lane_.disturbed) excuse_loss();
        expect_until(index);
    }
    arrived_[index] = true;
    if (late) {
        --tally_.lost;
    } else {
        ++heard_;
    }
    skip_to_missing_message();
    return operation;
}

void Receiver::complete(const ibv_wc& completion) {
    const auto slot = static_cast<std::uint32_t>(completion.wr_id);
    if (slot >= plan_.receives || !is_posted_[slot]) violation("receive " + std::to_string(slot) + " completed twice");
    is_posted_[slot] = false;
    --outstanding_;
    if (plan_.ordered() && !plan_.shared_receives && slot != completed_++ % plan_.receives)
        violation("receive " + std::to_string(slot) + " completed out of turn");
    if (completion.status != IBV_WC_SUCCESS) {
        if (!lane_.disturbed) violation(std::string("a receive failed: ") + ibv_wc_status_str(completion.status));
        return stop_posting();
    }

    const Operation operation = identify(completion);
    const std::uint32_t header = plan_.is_datagram() ? sizeof(ibv_grh) : 0;
    if (completion.byte_len != header + operation.length)
        violation(operation, "it came with " + std::to_string(completion.byte_len) + " bytes");
    const test::Bytes buffer = connection_.receive_buffer(slot).subspan(header);
    const std::uint32_t length = operation.is_send() ? operation.length : 0;
    if (const std::string wrong = difference(buffer, {operation.payload, length}); !wrong.empty())
        violation(operation, "in its message, " + wrong);
    // A message that was lost halfway leaves its bytes to the next.
    if (!loss_excused_ && !is_clear(buffer.subspan(length, Connection::margin)))
        violation(operation, "its receive buffer was overrun");
    std::memset(buffer.data(), 0, length);
    if (posting_) post(slot);
}

}  // namespace anyverbs::soak
