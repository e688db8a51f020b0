#include "bench/link.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <anyverbs/vendors/efa.hpp>
#include <atomic>
#include <stdexcept>
#include <utility>

namespace anyverbs::bench {
namespace {

constexpr std::uint32_t cold_bytes = 128U << 20U;
constexpr std::uint32_t window_bytes = 4U << 20U;
constexpr std::uint32_t max_window = 128;
constexpr std::uint32_t max_receives = 512;
constexpr std::uint32_t inline_size = 32;

constexpr std::uint32_t polls_per_watch = 4096;
constexpr std::chrono::milliseconds watch_interval{50};
constexpr std::chrono::seconds patience{30};

std::uint32_t quarter(std::uint32_t count) { return std::max(1U, count / 4); }

Link::Role other_than(Link::Role role) {
    return role == Link::Role::target ? Link::Role::initiator : Link::Role::target;
}

bool gets_data(const Trial& trial, Link::Role role) {
    if (trial.operation == Operation::read) return role == Link::Role::initiator;
    return role == Link::Role::target || !trial.streams;
}

// `reused` is how many there are unless they are cold.
std::uint32_t buffer_count(const Trial& trial, std::uint32_t reused) {
    return trial.workload.cold ? std::max({2U, reused, cold_bytes / Tour::stride(trial.size)}) : reused;
}

Access access_for(const Trial& trial, Operation remote) {
    if (trial.operation != remote) return Access::local_write;
    return remote == Operation::write ? Access::remote_write : Access::local_write | Access::remote_read;
}

// It differs from what the same buffer got in the lap before.
std::byte mark_of(const Tour& tour) { return static_cast<std::byte>(1 + tour.laps() % 2); }

}  // namespace

Transport transport_of(const Device& device) {
    constexpr std::uint32_t efa_vendor = 0x1d0f;
    return device.attributes().orig_attr.vendor_id == efa_vendor ? Transport::srd : Transport::rc;
}

std::string obstacle(const Device& device, Operation operation, std::uint32_t size) {
    std::uint32_t limit = device.port().max_msg_sz;
    if (operation != Operation::send && transport_of(device) == Transport::srd) {
        const efa::Capabilities can = efa::capabilities(device);
        const bool is_offered = operation == Operation::write ? can.write : can.read;
        if (!is_offered) return fmt::format("{} cannot {}", device.info().name, name_of(operation));
        limit = can.max_rdma_size;
    }
    if (size <= limit) return "";
    return fmt::format("{} can {} at most {} bytes", device.info().name, name_of(operation), limit);
}

Link::Link(const ProtectionDomain& domain, const Trial& trial, Role role, Line& line)
    : trial_(trial),
      line_(line),
      is_srd_(transport_of(domain.device()) == Transport::srd),
      gets_data_(gets_data(trial, role)),
      is_announced_(trial.operation == Operation::send ||
                    (trial.operation == Operation::write && trial.workload.consume)),
      window_(std::clamp(window_bytes / trial.size, 2U, max_window)),
      receive_depth_(trial.workload.consume ? window_ : max_receives),
      sources_(trial.size, buffer_count(trial, 1)),
      // A message must not be overwritten while it is read.
      destinations_(trial.size, buffer_count(trial, trial.workload.consume ? window_ : 1)),
      out_(domain, trial.size, gets_data(trial, other_than(role)) ? sources_.count() : 1, trial.workload.shareable,
           access_for(trial, Operation::read), Buffers::Content::message),
      in_(domain, trial.size, gets_data_ ? destinations_.count() : 1, trial.workload.shareable,
          access_for(trial, Operation::write), Buffers::Content::zeros),
      arrivals_(in_.tour()),
      checksum_(checksum(out_.bytes(0))),
      completions_(domain.device(), {.depth = max_window + max_receives}),
      pair_(domain, completions_,
            {.transport = is_srd_ ? Transport::srd : Transport::rc,
             .send_depth = max_window,
             .receive_depth = max_receives,
             .inline_size = inline_size,
             .ack_timeout = 18}) {
    line.tell(pair_.address().serialize());
    line.tell((trial.operation == Operation::read ? out_ : in_).remote().serialize());
    const Address address = Address::parse(line.hear());
    remote_ = RemoteBuffer::parse(line.hear());
    if (is_srd_) {
        peer_ = AddressHandle(domain, address);
    } else {
        pair_.connect(address);
    }
    replenish();
    line.meet();
}

std::uint64_t Link::warm_up_count() const {
    // A tour leaves no gap of three times the mean.
    return std::max(2U, std::min(destinations_.count(), destinations_.extent() / 4096 * 3));
}

void Link::stream(std::uint64_t count) {
    for (std::uint64_t left = count; left > 0; --left) {
        if (is_announced_) await([&] { return posted_ < receive_depth_ + received_ * quarter(receive_depth_); });
        transfer(left == 1 || (trial_.operation == Operation::read && trial_.workload.consume));
    }
    await([&] { return completed_ == posted_; });
}

void Link::ping(std::span<float> latencies) {
    const bool reads = trial_.operation == Operation::read;
    Clock::time_point before = Clock::now();
    for (float& latency : latencies) {
        transfer(reads);
        if (reads) {
            await([&] { return completed_ == posted_; });
        } else {
            await_message();
        }
        const Clock::time_point now = Clock::now();
        latency = std::chrono::duration<float, std::nano>(now - std::exchange(before, now)).count() / (reads ? 1 : 2);
    }
}

void Link::serve(std::uint64_t count) {
    if (trial_.streams && is_announced_) {
        awaited_ += count;
        await([&] { return received_ >= awaited_; });
    } else if (!trial_.streams && trial_.operation != Operation::read) {
        for (std::uint64_t i = 0; i < count; ++i) {
            await_message();
            transfer(false);
        }
    }
}

void Link::verify(std::uint64_t count) const {
    if (!gets_data_) return;
    Tour sent = out_.tour();
    for (Tour got = in_.tour(); count > 0 && got.laps() == 0; --count) {
        const std::span<const std::byte> bytes = in_.bytes(got.next());
        const std::span<const std::byte> expected = out_.bytes(sent.next());
        const auto [wrong, right] = std::ranges::mismatch(bytes, expected);
        if (wrong != bytes.end()) {
            throw std::runtime_error(fmt::format("wrong data: byte {} of a {} of {} bytes is {:#04x}, not {:#04x}",
                                                 wrong - bytes.begin(), name_of(trial_.operation), trial_.size,
                                                 static_cast<int>(*wrong), static_cast<int>(*right)));
        }
    }
}

void Link::transfer(bool needs_completion) {
    await([&] { return posted_ - completed_ < window_; });
    const std::byte mark = mark_of(sources_);
    const std::uint32_t from = sources_.next();
    const std::uint32_t to = destinations_.next();
    const bool is_small = trial_.size <= inline_size;
    if (trial_.operation == Operation::send) {
        Work work = Work::send(out_.slice(from));
        post(work.inlined(is_small), to, needs_completion);
    } else if (trial_.operation == Operation::write) {
        if (!trial_.streams && !is_announced_) out_.bytes(from).back() = mark;
        Work work = Work::write(out_.slice(from), remote_.slice(to));
        if (is_announced_) work.immediate(to);
        post(work.inlined(is_small && !is_srd_), to, needs_completion);
    } else {
        Work work = Work::read(in_.slice(to), remote_.slice(from));
        post(work, to, needs_completion);
    }
}

// The id of a request has the offset that it concerns, and above that how many requests its completion stands for.
void Link::post(Work& work, std::uint32_t offset, bool needs_completion) {
    const std::uint64_t covered = ++posted_ - signalled_;
    const bool signals = needs_completion || is_srd_ || covered >= quarter(window_);
    if (signals) signalled_ = posted_;
    if (is_srd_) work.to(peer_);
    pair_.post(work.id(covered << 32U | offset).signaled(signals)).check();
}

void Link::await_message() {
    if (is_announced_) {
        ++awaited_;
        await([&] { return received_ >= awaited_; });
        return;
    }
    const std::byte mark = mark_of(arrivals_);
    const std::atomic_ref last(in_.bytes(arrivals_.next()).back());
    // Relaxed: the rest of the message is not read until the trial is over.
    await([&] { return last.load(std::memory_order_relaxed) == mark; });
}

template <class Condition>
void Link::await(const Condition& condition) {
    if (condition()) return;
    idle_watches_ = 0;
    do {
        replenish();
        if (poll()) {
            idle_watches_ = 0;
        } else if (++idle_polls_ % polls_per_watch == 0) {
            watch();
        }
    } while (!condition());
}

// It runs when there is nothing better to do, so that a reply is not held up.
void Link::replenish() {
    if (!is_announced_) return;
    for (; receives_posted_ < received_ + receive_depth_; ++receives_posted_) {
        const std::uint32_t offset = arrivals_.next();
        pair_.post(Receive(in_.slice(offset), offset)).check();
    }
    if (!trial_.streams || !gets_data_) return;
    while ((posted_ + 1) * quarter(receive_depth_) <= received_ && posted_ - completed_ < max_window) {
        Work credit;
        post(credit, 0, true);
    }
}

bool Link::poll() {
    const int found = completions_.poll(polled_);
    if (found < 0) throw std::runtime_error("ibv_poll_cq failed");
    for (const Completion& completion : std::span(polled_).first(static_cast<std::size_t>(found))) {
        if (!completion.ok()) [[unlikely]] {
            line_.check();  // The other side may know better why.
            completion.check();
        }
        const Opcode opcode = completion.opcode();
        const bool is_arrival = opcode == Opcode::receive || opcode == Opcode::receive_write;
        if (is_arrival) {
            ++received_;
        } else {
            completed_ += completion.id() >> 32U;
        }
        if (trial_.workload.consume && gets_data_ && (is_arrival || opcode == Opcode::read)) {
            consume(completion.immediate().value_or(static_cast<std::uint32_t>(completion.id())));
        }
    }
    return found > 0;
}

void Link::consume(std::uint32_t offset) const {
    if (checksum(in_.bytes(offset)) != checksum_) {
        throw std::runtime_error(fmt::format("wrong data: a {} of {} bytes arrived with another checksum",
                                             name_of(trial_.operation), trial_.size));
    }
}

// Counts intervals rather than time, so that a job can be stopped and continued.
void Link::watch() {
    const Clock::time_point now = Clock::now();
    if (now < next_watch_) return;
    next_watch_ = now + watch_interval;
    line_.check();
    if (++idle_watches_ > patience / watch_interval) {
        throw std::runtime_error(fmt::format("nothing has come from the other side for {} s", patience.count()));
    }
}

}  // namespace anyverbs::bench
