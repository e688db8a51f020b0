// A stream that is CUDA's: lists become calls of cuStreamBatchMemOp.
#include <algorithm>

#include "api/triggered/cuda.hpp"
#include "api/triggered/stream.hpp"

namespace anyverbs::detail {
namespace {

using cuda::driver;
using cuda::MemoryOperation;
using triggered::Operation;

// The first exception of the stream's host functions.
struct FirstFailure {
    void rethrow() {
        const std::lock_guard guard(mutex);
        if (thrown) std::rethrow_exception(thrown);
    }

    std::mutex mutex;
    std::exception_ptr thrown;
};

struct HostFunction {
    static void run_and_delete(void* argument) {
        const std::unique_ptr<HostFunction> call(static_cast<HostFunction*>(argument));
        try {
            call->function();
        } catch (...) {
            if (!std::current_exception()) throw;  // The function has ended the thread.
            const std::lock_guard guard(call->failure->mutex);
            if (!call->failure->thrown) call->failure->thrown = std::current_exception();
        }
    }

    std::function<void()> function;
    std::shared_ptr<FirstFailure> failure;
};

class CudaStream final : public StreamNode {
public:
    // Without a handle it makes a stream of its own.
    CudaStream(void* context, std::optional<void*> handle)
        : context_(context), handle_(handle.value_or(nullptr)), is_own_(!handle) {
        const cuda::Current current(context_);
        int device = 0;
        cuda::check("cuCtxGetDevice", driver().current_device(&device));
        const auto can = [&](cuda::DeviceAttribute attribute) {
            int value = 0;
            return driver().device_attribute(&value, attribute, device) == 0 && value != 0;
        };
        has_64_bits_ = can(cuda::has_64_bit_operations);
        has_nor_ = can(cuda::has_nor);
        can_flush_ = can(cuda::can_flush);
        keeps_order_ = can(cuda::remote_write_order);
        // A blocked stream must not hold up the default stream, which may be what releases it.
        constexpr unsigned non_blocking = 1;
        if (is_own_) cuda::check("cuStreamCreate", driver().create_stream(&handle_, non_blocking));
    }

    ~CudaStream() override {
        constexpr std::uint64_t grace_ns = 1'000'000'000;
        if (is_inherited()) {  // CUDA does not survive a fork.
            abandon(batch_);
            abandon(held_);
            return;
        }
        const cuda::Current current(context_);
        // Nothing can cancel a blocked CUDA stream, so what it may yet touch must stay.
        if (!held_.empty() &&
            !ring::await(grace_ns, [&] { return driver().query_stream(handle_) != cuda::not_ready; })) {
            [[maybe_unused]] const auto* leaked = new (std::nothrow) Held(std::move(held_));
        }
        if (is_own_) driver().destroy_stream(handle_);
    }

    [[nodiscard]] bool is_cuda() const noexcept override { return true; }
    [[nodiscard]] Executor executor() const noexcept override { return reinterpret_cast<Executor>(handle_); }
    [[nodiscard]] bool orders_remote_writes() const noexcept override { return keeps_order_; }

    void submit(Script& script) override {
        failure_->rethrow();
        const cuda::Current current(context_);
        refuse_capture("triggered::Stream::submit");
        release_finished(script.held);
        const std::lock_guard guard(mutex_);
        translate(script);
        for (const auto& node : script.held) {
            if (!is_held(node)) held_.push_back(node);
        }
        for (std::size_t done = 0; done < batch_.size(); done += cuda::longest_batch) {
            const auto size = static_cast<unsigned>(std::min(batch_.size() - done, cuda::longest_batch));
            const int result = driver().batch(handle_, size, &batch_[done], 0);
            if (result == 0) continue;
            if (done != 0) script.mark_fired(executor());
            cuda::check("cuStreamBatchMemOp", result,
                        done != 0 ? "A part of the list is on the stream, so its queue pairs can only be closed" : "");
        }
        script.mark_fired(executor());
    }

    void launch(std::function<void()> function) override {
        failure_->rethrow();
        const cuda::Current current(context_);
        refuse_capture("triggered::Stream::launch");
        auto call = std::make_unique<HostFunction>(HostFunction{std::move(function), failure_});
        cuda::check("cuLaunchHostFunc", driver().launch_function(handle_, HostFunction::run_and_delete, call.get()));
        static_cast<void>(call.release());
    }

    bool synchronize(Timeout timeout) override {
        const cuda::Current current(context_);
        Held finished;
        const bool over = ring::await(timeout.count(), [&] {
            const std::lock_guard guard(mutex_);
            if (!is_idle()) return false;
            finished.swap(held_);
            return true;
        });
        failure_->rethrow();
        return over;
    }

    void* address_of(Block& block, void* inside) override {
        const cuda::Current current(context_);
        return reinterpret_cast<void*>(block.address_on_gpu(inside));
    }

    std::shared_ptr<Block> allocate_zeroed(std::size_t size) override {
        const cuda::Current current(context_);
        const std::shared_ptr<std::byte> memory = cuda::allocate(size);
        const auto address = reinterpret_cast<cuda::Address>(memory.get());
        cuda::check("cuMemsetD8Async", driver().fill(address, 0, size, handle_));
        return std::make_shared<Block>(Block{Block::Kind::gpu, memory.get(), size, memory, address});
    }

private:
    static constexpr std::size_t none = SIZE_MAX;

    [[nodiscard]] bool is_idle() const {
        const int result = driver().query_stream(handle_);
        if (result != cuda::not_ready) cuda::check("cuStreamQuery", result);
        return result == 0;
    }

    // A graph may run any number of times, or never, and our lists and functions must run once.
    void refuse_capture(const char* call) const {
        int status = 0;
        cuda::check("cuStreamIsCapturing", driver().is_capturing(handle_, &status));
        if (status != 0)
            fail(call, EOPNOTSUPP, "the stream is being captured into a CUDA graph. End the capture first");
    }

    [[nodiscard]] bool is_held(const std::shared_ptr<Node>& node) const {
        return std::ranges::find(held_, node) != held_.end();
    }

    // Freeing memory waits for the whole device, so it must come before a batch that may block. The stream is asked
    // only when the set would grow.
    void release_finished(const Held& needed) {
        Held finished;
        const std::lock_guard guard(mutex_);
        const auto is_old = [&](const auto& node) { return is_held(node); };
        if (!held_.empty() && !std::ranges::all_of(needed, is_old) && is_idle()) finished.swap(held_);
    }

    // Writes take no flags: each then has a barrier before it.
    void translate(const Script& script) {
        batch_.clear();
        std::size_t flushing = none;  // A wait whose flush a later one can take over.
        for (std::size_t i = 0; i < script.operations.size(); ++i) {
            const Operation& operation = script.operations[i];
            Block* block = script.blocks[i];
            const cuda::Address address = block != nullptr ? block->address_on_gpu(operation.address) : 0;
            if (operation.kind == Operation::Kind::fence) {
                batch_.push_back({MemoryOperation::barrier});
            } else if (operation.kind == Operation::Kind::wait) {
                add_wait(operation, address, flushing);
            } else {
                add_write(operation, address);
                if (block->is_users) flushing = none;  // It may release a kernel that reads what has arrived.
            }
        }
    }

    void add_wait(const Operation& wait, cuda::Address address, std::size_t& flushing) {
        if (wait.condition == triggered::Condition::any_clear && !has_nor_) {
            fail("triggered::Stream::submit", EOPNOTSUPP,
                 "this GPU's streams cannot wait for a clear bit (NOR), as a wait for a completion does. That needs "
                 "compute capability 7.0");
        }
        batch_.push_back(
            {MemoryOperation::wait_32, 0, address, wait.value, static_cast<std::uint32_t>(wait.condition)});
        if (!wait.flush) return;
        if (!can_flush_) return require_order("triggered::Stream::submit", "its streams");
        if (flushing != none) batch_[flushing].flags &= ~MemoryOperation::flush;
        batch_.back().flags |= MemoryOperation::flush;
        flushing = batch_.size() - 1;
    }

    void add_write(const Operation& write, cuda::Address address) {
        const bool is_wide = write.kind == Operation::Kind::write_64;
        if (is_wide && has_64_bits_) return batch_.push_back({MemoryOperation::write_64, 0, address, write.value});
        batch_.push_back({MemoryOperation::write_32, 0, address, write.value & UINT32_MAX});
        if (is_wide) batch_.push_back({MemoryOperation::write_32, 0, address + 4, write.value >> 32});
    }

    void* context_;
    void* handle_;
    bool is_own_;
    bool has_64_bits_ = false;
    bool has_nor_ = false;
    bool can_flush_ = false;
    bool keeps_order_ = false;
    std::shared_ptr<FirstFailure> failure_ = std::make_shared<FirstFailure>();

    std::mutex mutex_;  // For these two.
    std::vector<MemoryOperation> batch_;
    Held held_;
};

}  // namespace

std::shared_ptr<StreamNode> make_cuda_stream(int gpu) {
    return std::make_shared<CudaStream>(cuda::primary_context(gpu), std::nullopt);
}

std::shared_ptr<StreamNode> borrow_cuda_stream(void* handle) {
    constexpr std::uintptr_t last_default_stream = 2;  // Null, legacy and per-thread belong to the current context.
    void* context = nullptr;
    if (reinterpret_cast<std::uintptr_t>(handle) <= last_default_stream) {
        context = cuda::default_context();
    } else {
        cuda::check("cuStreamGetCtx", driver().stream_context(handle, &context));
    }
    return std::make_shared<CudaStream>(context, handle);
}

}  // namespace anyverbs::detail
