// Filling lists, and firing them on any executor.
#include <algorithm>
#include <cstring>

#include "anyverbs/vendors/efa.hpp"
#include "api/beyond_cpu.hpp"
#include "api/triggered/stream.hpp"
#include "api/waiting.hpp"

namespace anyverbs {

using namespace detail;
using triggered::Operation;

namespace {

// The operations last, since their room stands for that of the other two.
[[gnu::noinline]] void grow(Script& script, std::size_t more) {
    const std::size_t room = 2 * script.operations.size() + more;
    script.promises.reserve(room);
    script.blocks.reserve(room);
    script.operations.reserve(room);
}

// Holding one twice does no harm, so a short look back is enough.
[[gnu::noinline]] void hold(Held& held, const std::shared_ptr<Node>& needed) {
    const std::size_t recent = std::min<std::size_t>(held.size(), 8);
    if (needed && std::find(held.end() - recent, held.end(), needed) == held.end()) held.push_back(needed);
}

// After this, adding that many operations and a promise cannot fail.
[[gnu::always_inline]] inline void make_room(Script& script, std::size_t operations,
                                             const std::shared_ptr<Node>& needed) {
    if (script.operations.room() < operations) [[unlikely]]
        grow(script, operations);
    if (script.held.empty() || script.held.back() != needed) hold(script.held, needed);
}

void add(Script& script, const Operation& operation, Block* block) {
    *script.operations.extend(1) = operation;
    *script.blocks.extend(1) = block;
    script.needs_gpu |= block != nullptr && block->kind == Block::Kind::gpu;
}

[[gnu::noinline]] void begin(std::unique_ptr<Script>& script) {
    if (script && script->is_inherited()) fail_inherited("triggered::List");
    if (script) fail("triggered::List", EINVAL, "a part of this list has run. Call run() again, or clear()");
    script = std::make_unique<Script>();
}

// Points the two operations of a wait at an entry.
void aim(Script& script, Script::Promise& promise, std::uint32_t index) noexcept {
    CompletionRing& queue = *promise.completions;
    const bool comes_set = queue.entries.comes_set(index);
    script.operations[promise.last_operation - 1] = {
        queue.entries.owner_word(index), comes_set ? ring::owner_bit : ~ring::owner_bit, Operation::Kind::wait,
        comes_set ? triggered::Condition::any_set : triggered::Condition::any_clear, true};
    script.operations[promise.last_operation] = {queue.busy(index), 0, Operation::Kind::write_32};
    promise.begin = index;
    queue.claimant(index) = &script;
}

// Gives up all of a list's claims, the first of which is `first`. Later waits move up, since the completions that they
// counted on may now never come. One that has fired cannot, and so covers the entries before it.
void give_up_claims(const Script& leaving, CompletionRing& queue, std::uint32_t first) noexcept {
    std::uint32_t vacant = first;
    const auto release_up_to = [&](std::uint32_t end) {
        for (; vacant != end; ++vacant) ring::store_through(queue.busy(vacant), 0U);
    };
    for (std::uint32_t index = first; index != queue.claimed; ++index) {
        Script* claimant = std::exchange(queue.claimant(index), nullptr);
        if (claimant == nullptr) {
            release_up_to(index);
            ++vacant;
        } else if (claimant != &leaving) {
            const auto is_its = [&](const auto& one) { return one.completions == &queue && one.begin == index; };
            aim(*claimant, *std::ranges::find_if(claimant->promises, is_its), vacant++);
        }
    }
    release_up_to(std::exchange(queue.claimed, vacant));
}

triggered::Stream owner_of_stream(const std::shared_ptr<StreamNode>& node) {
    triggered::Stream stream;
    Inside::set(stream, node.get(), node);
    return stream;
}

}  // namespace

void StreamNode::require_order(const char* call, const char* waiter) const {
    if (orders_remote_writes() || !BeyondCpu::any_on_gpu()) return;
    fail(call, EOPNOTSUPP,
         "this GPU may reorder what a NIC writes to it, and {} cannot flush that, so old bytes could be read after the "
         "wait. "
         "Register only host memory, or wait on the CPU and launch the next kernel from there",
         waiter);
}

void Script::check(const char* call, Executor executor, bool is_cpu) const {
    if (is_cpu && needs_gpu) fail(call, EFAULT, "the list uses Memory::on_gpu(), which only a CUDA stream can reach");
    for (const Promise& promise : promises) {
        promise.pair->turn = promise.pair->fired();
        if (promise.pair->efa) promise.pair->staged = promise.pair->efa->produced;
    }
    for (const Promise& promise : promises) {
        if (promise.completions != nullptr) continue;
        TriggeredNode& pair = *promise.pair;
        pair.check_turn(call, std::exchange(pair.turn, promise.end), promise.begin, executor);
        if (!pair.efa) continue;
        Operation* next =
            &operations[promise.last_operation - 2 - (promise.end - promise.begin) * EfaQueues::stores_per_entry];
        for (std::uint32_t index = promise.begin; index != promise.end; ++index)
            next = std::ranges::copy(pair.efa->stores_of(index, pair.staged++), next).out;
        operations[promise.last_operation - 2].value = htobe32(pair.staged & 0xffff);
        operations[promise.last_operation].value = pair.staged & 0xffff;
    }
    ring::fence();  // The WQEs and flags must be there before anything can fire.
}

void Script::Promise::keep(Executor executor) const noexcept {
    if (completions == nullptr) return pair->mark_fired(end, executor);
    completions->claimant(begin) = nullptr;
}

void Script::mark_fired(Executor executor) noexcept {
    for (const Promise& promise : promises) promise.keep(executor);
    reset();
}

void Script::reset() noexcept {
    operations.resize(0);
    blocks.resize(0);
    promises.resize(0);
    held.clear();
    done = 0;
    needs_gpu = false;
}

namespace triggered {

List::List() = default;
List::List(List&& other) noexcept = default;
List::~List() { clear(); }

List& List::operator=(List&& other) noexcept {
    if (this == &other) return *this;
    clear();
    script_.swap(other.script_);
    return *this;
}

inline Script& List::script() {
    if (!script_ || script_->done != 0 || script_->is_inherited()) [[unlikely]]
        begin(script_);
    return *script_;
}

List& List::send(QueuePair& pair, std::span<const Work> chain) {
    auto& node = node_of<TriggeredNode>(pair);
    Script& list = script();
    const std::size_t stores = node.efa ? chain.size() * EfaQueues::stores_per_entry : 0;
    make_room(list, stores + 3, Inside::node(pair));
    const SendQueue::Chain written = node.prepare("triggered::List::send", chain);
    // Script::check() fills them in.
    for (std::size_t i = 0; i < stores; ++i)
        add(list, {nullptr, 0, Operation::Kind::write_64}, node.efa->entries_block.get());
    Operation* added = list.operations.extend(3);
    added[0] = {node.send_ring().record, written.record, Operation::Kind::write_32};
    added[1] = {nullptr, 0, Operation::Kind::fence};
    added[2] = {written.doorbell, written.first_bytes,
                node.efa ? Operation::Kind::write_32 : Operation::Kind::write_64};
    Block** blocks = list.blocks.extend(3);
    blocks[0] = node.record;
    blocks[1] = nullptr;
    blocks[2] = node.doorbell.get();
    *list.promises.extend(1) = {&node, nullptr, written.begin, written.end, list.operations.size() - 1};
    return *this;
}

List& List::wait(const CompletionQueue& completions) {
    constexpr const char* call = "triggered::List::wait";
    auto& queue = node_of<CompletionRing>(completions);
    queue.check_ours(call);
    // One bit tells laps apart, so a wait must not run a lap ahead.
    if (queue.claimed - queue.consumed == queue.entries.count) [[unlikely]]
        fail(call, ENOMEM, "all {} entries of the completion queue are claimed. Poll or retire it",
             queue.entries.count);
    Script& list = script();
    make_room(list, 2, Inside::node(completions));

    const std::uint32_t index = queue.claimed++;
    ring::store(queue.busy(index), 1U);
    if (queue.pair->words->is_on_gpu()) ring::fence();
    add(list, {}, queue.block);
    add(list, {}, queue.pair->words);
    aim(list, *list.promises.extend(1) = {queue.pair, &queue, 0, 0, list.operations.size() - 1}, index);
    return *this;
}

List& List::wait_value(const Memory& memory, std::size_t offset, Condition condition, std::uint32_t value, bool flush) {
    constexpr const char* call = "triggered::List::wait_value";
    const auto& node = node_of<MemoryNode>(memory);
    std::uint32_t* word = node.words(call, offset);
    if (condition > Condition::any_clear) fail(call, EINVAL, "there is no condition {}", static_cast<int>(condition));
    if ((condition == Condition::any_set && value == 0) || (condition == Condition::any_clear && value == UINT32_MAX)) {
        fail(call, EINVAL, "with the value {:#x} this condition can never hold", value);
    }
    make_room(script(), 1, Inside::node(memory));
    add(*script_, {word, value, Operation::Kind::wait, condition, flush}, node.block.get());
    return *this;
}

List& List::write_value(const Memory& memory, std::size_t offset, std::uint32_t value) {
    return copy(memory, offset, {&value, sizeof value});
}

List& List::copy(const Memory& memory, std::size_t offset, Bytes bytes) {
    constexpr const char* call = "triggered::List";
    const auto& node = node_of<MemoryNode>(memory);
    if (bytes.size() > longest_copy)
        fail(call, EINVAL, "a copy has at most {} bytes, not {}", longest_copy, bytes.size());
    auto* to = reinterpret_cast<std::byte*>(node.words(call, offset, bytes.size()));
    make_room(script(), bytes.size() / 8 + 2, Inside::node(memory));
    for (std::size_t done = 0; done < bytes.size();) {
        const bool is_wide = bytes.size() - done >= 8 && reinterpret_cast<std::uintptr_t>(to + done) % 8 == 0;
        Operation operation{to + done, 0, is_wide ? Operation::Kind::write_64 : Operation::Kind::write_32};
        std::memcpy(&operation.value, &bytes[done], is_wide ? 8 : 4);
        add(*script_, operation, node.block.get());
        done += is_wide ? 8 : 4;
    }
    return *this;
}

List& List::fence() {
    make_room(script(), 1, nullptr);
    add(*script_, {nullptr, 0, Operation::Kind::fence}, nullptr);
    return *this;
}

std::span<const Operation> List::operations() const noexcept {
    return script_ && !script_->is_inherited() ? script_->operations.subspan(script_->done) : std::span<Operation>();
}

// Promises are kept one by one, so that after a timeout the rest can still be taken back.
void List::run(Timeout timeout) {
    constexpr const char* call = "triggered::List::run";
    if (!script_) return;
    Script& list = *script_;
    if (list.is_inherited()) fail_inherited("triggered::List");
    list.check(call, calling_thread, true);
    const Deadline deadline(timeout);
    auto promise = list.promises.begin();
    for (; list.done < list.operations.size(); ++list.done) {
        const Operation& next = list.operations[list.done];
        if (!next.try_run() && !ring::await(deadline.left().count(), [&] { return next.try_run(); })) {
            list.promises.resize(std::move(promise, list.promises.end(), list.promises.begin()) -
                                 list.promises.begin());
            throw_timeout(call);
        }
        if (promise == list.promises.end() || promise->last_operation != list.done) continue;
        (promise++)->keep(calling_thread);
    }
    list.reset();
}

void List::clear() noexcept {
    // A forked child shares the rings, and would take back its parent's work.
    if (script_ && script_->is_inherited()) static_cast<void>(script_.release());
    if (!script_) return;
    for (const Script::Promise& promise : script_->promises) {
        if (CompletionRing* queue = promise.completions) {
            if (queue->claimant(promise.begin) == script_.get()) give_up_claims(*script_, *queue, promise.begin);
        } else {
            promise.pair->withdraw(promise.begin, promise.end);
        }
    }
    for (const Script::Promise& promise : script_->promises) promise.pair->trim();
    script_->reset();
}

Stream Stream::open() { return why_no_cuda().empty() ? cuda() : host(); }

Stream Stream::host() { return owner_of_stream(make_host_stream()); }

Stream Stream::cuda(int gpu) { return owner_of_stream(make_cuda_stream(gpu)); }

Stream Stream::from_cuda(void* handle) { return owner_of_stream(borrow_cuda_stream(handle)); }

bool Stream::is_cuda() const { return node_of<StreamNode>(*this).is_cuda(); }

void* Stream::cuda_handle() const {
    if (!is_cuda()) fail(StreamNode::name, EINVAL, "a host stream has no CUDA handle");
    return reinterpret_cast<void*>(raw()->executor());
}

void Stream::submit(List& list) {
    auto& node = node_of<StreamNode>(*this);
    Script& script = list.script();
    script.check("triggered::Stream::submit", node.executor(), !node.is_cuda());
    node.submit(script);
}

void Stream::launch(std::function<void()> function) {
    if (!function) fail("triggered::Stream::launch", EINVAL, "the function is empty");
    node_of<StreamNode>(*this).launch(std::move(function));
}

bool Stream::try_synchronize(Timeout timeout) {
    return node_of<StreamNode>(*this).synchronize(std::max(timeout, no_wait));
}

void Stream::synchronize(Timeout timeout) {
    if (!try_synchronize(timeout)) throw_timeout("triggered::Stream::synchronize");
}

void* Stream::address_of(const Memory& memory) {
    auto& node = node_of<StreamNode>(*this);
    Block& block = *node_of<MemoryNode>(memory).block;
    if (block.kind == Block::Kind::gpu && !node.is_cuda()) {
        fail("triggered::Stream::address_of", EFAULT, "a host stream cannot reach Memory::on_gpu()");
    }
    return node.address_of(block, block.start);
}

KernelList Stream::hand_over(List& list) {
    constexpr const char* call = "triggered::Stream::hand_over";
    auto& node = node_of<StreamNode>(*this);
    Script& script = list.script();
    script.check(call, node.executor(), !node.is_cuda());
    check_limit(call, "the number of operations", script.operations.size(), KernelList::capacity, "a KernelList");
    if (std::ranges::any_of(script.operations, &Operation::flush)) node.require_order(call, "a kernel");
    KernelList result{};
    for (Operation operation : script.operations) {
        if (Block* block = script.blocks[result.count]) {
            operation.address = node.address_of(*block, operation.address);
        }
        result.operations[result.count++] = operation;
    }
    script.mark_fired(node.executor());
    return result;
}

KernelQueue Stream::hand_over(QueuePair& pair) {
    constexpr const char* call = "triggered::Stream::hand_over";
    auto& stream = node_of<StreamNode>(*this);
    auto& node = node_of<TriggeredNode>(pair);
    const Transport transport = node.options.transport;
    if ((transport != Transport::rc && transport != Transport::dc_initiator && transport != Transport::srd) ||
        node.options.send_depth == 0) {
        fail(call, EOPNOTSUPP, "kernels build requests only for an RC, DC or SRD send queue. Hand over a list instead");
    }
    if (node.send_queue.refusal == ENOTCONN) node.send_queue.check_open(call);
    if (node.counters || node.executor != nobody || node.prepared() != 0 || node.sends.claimed != node.sends.consumed) {
        fail(call, EBUSY, "the send queue has been used or handed over already. Copy the KernelQueue, or call reset()");
    }
    if (node.efa) stream.require_order(call, "a kernel on EFA");

    const auto translate = [&]<class T>(T*& pointer, Block& block) {
        pointer = static_cast<T*>(stream.address_of(block, pointer));
    };
    ring::SendRing sends = node.send_ring();
    ring::Entries entries = node.sends.entries;
    sends.reads_back = !node.efa && !stream.orders_remote_writes();
    entries.first = node.sends.consumed;
    translate(sends.units, node.efa ? *node.efa->entries_block : node.memory->holding(sends.units));
    translate(sends.record, *node.record);
    translate(sends.doorbell, *node.doorbell);
    if (node.efa) translate(sends.values, *node.efa->values_block);
    translate(entries.start, *node.sends.block);
    translate(entries.record, node.memory->holding(entries.record));
    node.counters = stream.allocate_zeroed(sizeof(ring::Counters));
    node.send_queue.refusal = EBUSY;
    return {sends, entries, reinterpret_cast<ring::Counters*>(node.counters->start)};
}

KernelPeer Stream::hand_over(const AddressHandle& peer) {  // NOLINT(readability-convert-member-functions-to-static)
    if (!peer) fail_closed("AddressHandle");
    KernelPeer result{.is_set = true};
    if (verbs().has(Library::mlx5) && verbs().mlx5dv_is_supported(peer.raw()->context->device)) {
        const mlx5_wqe_av vector = address_vector(peer.raw(), peer.number(), peer.key(), Transport::dc_initiator);
        std::memcpy(&result.units[0], &vector, sizeof vector);
    } else {
        ring::efa::address(&result.units[0], efa::handle_number(peer), static_cast<std::uint16_t>(peer.number()),
                           static_cast<std::uint32_t>(peer.key()));
    }
    return result;
}

}  // namespace triggered
}  // namespace anyverbs
