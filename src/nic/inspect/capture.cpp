#include "nic/inspect/capture.hpp"

namespace anyverbs::nic {

Capture::Capture(const std::string&) {}
void Capture::on_request(const QueuePair&, const Work&, const Transfer&, Carried) noexcept {}
void Capture::on_verdict(const QueuePair&, const Work&, const Ticket&, Verdict, const std::byte*) noexcept {}
void Capture::leave_parent() noexcept {}

}  // namespace anyverbs::nic
