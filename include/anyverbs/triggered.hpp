// Sends that a CUDA stream or kernel starts, and completions that it waits for, with no CPU between. It needs an mlx5
// or EFA device. docs/triggered.md is its reference.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "anyverbs/triggered_kernel.hpp"
#include "anyverbs/vendors/mlx5.hpp"
#include "anyverbs/verbs/queue_pair.hpp"

namespace anyverbs::detail {

struct Script;
struct StreamNode;

}  // namespace anyverbs::detail

namespace anyverbs::triggered {

// Why CUDA streams, or GPU memory through gdrcopy, cannot be had. Empty if they can.
std::string why_no_cuda();
std::string why_no_gdrcopy();

// Of KernelQueue::syndrome().
Status status_of(std::uint32_t syndrome) noexcept;

enum class Placement {
    host,        // It is pinned when a CUDA stream first uses it.
    gpu,         // Mapped for the CPU by gdrcopy; EOPNOTSUPP without. The GPU is the current one, or else the first.
    prefer_gpu,  // The host where that fails.
};

// Memory that streams and kernels can reach, for flags and payloads.
class Memory : public Owner<std::byte> {
public:
    Memory() = default;
    // Zeroed and page-aligned.
    explicit Memory(std::size_t size, Placement placement = Placement::host);
    // Host memory of your own that starts on a page, such as MemoryRegion::allocate() gives. Its pages must be in no
    // other Memory. `keep` is held for as long as a stream may use it.
    static Memory in_place(MutableBytes memory, std::shared_ptr<const void> keep = nullptr);
    // GPU memory of your own, which the CPU and so a host stream cannot reach.
    static Memory on_gpu(void* start, std::size_t size, std::shared_ptr<const void> keep = nullptr);

    [[nodiscard]] std::size_t size() const;
    // `host` or `gpu`.
    [[nodiscard]] Placement placement() const;
    // For the CPU. Empty if it cannot reach the memory.
    [[nodiscard]] MutableBytes bytes() const;
    // A 32-bit word, ordered with what streams do. Offsets are in bytes.
    [[nodiscard]] std::uint32_t load(std::size_t offset) const;
    void store(std::size_t offset, std::uint32_t value);

    // Registers it for payloads.
    [[nodiscard]] MemoryRegion region(const ProtectionDomain& domain, Access access = Access::local_write) const;
};

// One of a queue pair's own two. It keeps the queue pair alive.
class CompletionQueue : public Owner<ibv_cq> {
public:
    // Takes completions in order, and stops at one whose wait has not passed. Returns how many.
    std::size_t poll(std::span<Completion> into);
    Completion next(Timeout timeout = forever);
    std::optional<Completion> try_next(Timeout timeout = no_wait);
    // Takes only the completions whose waits have passed, which frees their slots, and leaves the rest to later waits.
    // Returns how many.
    std::size_t retire(std::span<Completion> into);
    // The same, but drops them, and throws EIO for one that failed.
    std::size_t retire();
};

// It has its own completion queues, and a DC or XRC target its own shared receive queue. One thread at a time may use
// it, its completion queues and the lists that hold its work. It lives on while a list or a stream needs it.
class QueuePair : public Owner<ibv_qp> {
public:
    QueuePair() = default;
    // `placement` is that of the flags of its waits.
    explicit QueuePair(const ProtectionDomain& domain, const QueuePairOptions& options = {},
                       Placement placement = Placement::host);
    // An XRC target, whatever options.transport says.
    QueuePair(const ProtectionDomain& domain, const XrcDomain& xrc_domain, const QueuePairOptions& options = {},
              Placement placement = Placement::host);

    [[nodiscard]] std::uint32_t number() const;
    [[nodiscard]] Address address() const;
    [[nodiscard]] const QueuePairOptions& options() const;
    [[nodiscard]] State state() const;
    // `host` or `gpu`.
    [[nodiscard]] Placement placement() const;
    // Of an XRC target, for Work::to_shared_queue().
    [[nodiscard]] std::uint32_t shared_queue() const;

    void connect(const Address& peer);
    // Goes to State::error. Work that has been or will be fired completes as flushed, which ends its waits.
    // The receives of an XRC target are not flushed, and a DC target refuses.
    void abort();
    // Makes it as it was when new, with the same number. Its work and the completions that were not taken are dropped.
    // Throws EBUSY while a list or a stream has some of its sends or waits. Kernels that have its queue must have
    // ended.
    void reset();

    [[nodiscard]] CompletionQueue sends() const;
    [[nodiscard]] CompletionQueue receives() const;

    // These act at once, on the CPU, and throw if they cannot.
    void receive(const Pieces& into, std::uint64_t id = 0);
    void post(std::span<const Work> chain);
    void post(const Work& work) { post({&work, 1}); }
};

// Operations to fire as one batch. Firing empties it for reuse. A call that throws changes nothing.
class List {
public:
    List();
    List(List&& other) noexcept;
    List& operator=(List&& other) noexcept;
    ~List();

    // Writes the requests into the send queue, and adds the three operations that start them all. Inlined bytes are
    // copied now, and all others when it fires.
    List& send(QueuePair& pair, std::span<const Work> chain);
    List& send(QueuePair& pair, const Work& work) { return send(pair, {&work, 1}); }
    // Claims the first completion that is neither polled nor claimed, and adds the two operations that wait for it.
    List& wait(const CompletionQueue& completions);

    // Offsets are in bytes, and multiples of 4.
    List& wait_value(const Memory& memory, std::size_t offset, Condition condition, std::uint32_t value,
                     bool flush = false);
    List& write_value(const Memory& memory, std::size_t offset, std::uint32_t value);
    // Whole 32-bit words, and at most `longest_copy` bytes. They are read now.
    List& copy(const Memory& memory, std::size_t offset, Bytes bytes);
    static constexpr std::size_t longest_copy = 1024;
    // Earlier writes reach the whole system before later ones.
    List& fence();

    // With the CPU's addresses.
    [[nodiscard]] std::span<const Operation> operations() const noexcept;

    // Fires it on this thread. After ETIMEDOUT the rest stays in the list, which can then only be run again or cleared.
    void run(Timeout timeout = forever);
    // Takes back what has not been fired, as destruction does: sends never happen, and the waits of other
    // lists that have not fired move up to the completions that it had claimed.
    void clear() noexcept;

private:
    friend class Stream;

    anyverbs::detail::Script& script();

    std::unique_ptr<anyverbs::detail::Script> script_;
};

// Runs lists and functions in order. Closing a host stream drops what has not run, so synchronize first.
class Stream : public Owner<anyverbs::detail::StreamNode> {
public:
    // A new CUDA stream if there is a GPU, and otherwise a host stream.
    static Stream open();
    // A thread.
    static Stream host();
    // A new stream of that GPU's primary context.
    static Stream cuda(int gpu = 0);
    // A cudaStream_t or CUstream of yours, which must outlast this. Null is the default stream.
    static Stream from_cuda(void* handle);

    [[nodiscard]] bool is_cuda() const;
    [[nodiscard]] void* cuda_handle() const;

    // Fires a list. Throws EINVAL if a send that was prepared before one of its own has not been fired, and EBUSY if
    // that still waits on another stream.
    void submit(List& list);
    // A host stream's kernel, or a CUDA stream's host function, which must not call CUDA. If it throws, a host stream
    // runs nothing more, and later calls on either kind throw the same.
    void launch(std::function<void()> function);

    void synchronize(Timeout timeout = forever);
    bool try_synchronize(Timeout timeout = no_wait);

    // For the kernels of this stream. Keep the queue pairs and the memory open until those have ended.
    // This counts as firing the list.
    [[nodiscard]] KernelList hand_over(List& list);
    // An RC, DC or SRD queue pair that is ready, and has not sent yet. Until its reset() only kernels can send on it.
    [[nodiscard]] KernelQueue hand_over(QueuePair& pair);
    // Keep the handle open too.
    [[nodiscard]] KernelPeer hand_over(const AddressHandle& peer);
    [[nodiscard]] void* address_of(const Memory& memory);
};

}  // namespace anyverbs::triggered
