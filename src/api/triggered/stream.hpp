// What a list holds, and what the two kinds of stream have in common.
#pragma once

#include <functional>
#include <vector>

#include "api/triggered/queues.hpp"

namespace anyverbs::detail {

using Held = std::vector<std::shared_ptr<Node>>;

// A vector whose room is made beforehand, so that adding to it is only the stores.
template <class T>
class Column : public std::span<T> {
public:
    [[nodiscard]] std::size_t room() const noexcept { return storage_.size() - this->size(); }
    void reserve(std::size_t capacity) {
        storage_.resize(capacity);
        resize(this->size());
    }
    void resize(std::size_t size) noexcept { std::span<T>::operator=({storage_.data(), size}); }
    // The first of the new values.
    T* extend(std::size_t more) noexcept {
        const std::size_t old = this->size();
        resize(old + more);
        return storage_.data() + old;
    }

private:
    std::vector<T> storage_;
};

struct Script : Origin {
    // A chain of sends, or a claim.
    struct Promise {
        TriggeredNode* pair;
        CompletionRing* completions;  // Null for sends.
        std::uint32_t begin;
        std::uint32_t end;  // Of sends.
        std::size_t last_operation;

        // Once its operations are on their way.
        void keep(Executor executor) const noexcept;
    };

    // Throws if it cannot fire there now.
    void check(const char* call, Executor executor, bool is_cpu) const;
    // After check(), once the operations are on their way.
    void mark_fired(Executor executor) noexcept;
    void reset() noexcept;

    Column<triggered::Operation> operations;
    Column<Block*> blocks;  // What each operation acts on; null for a fence.
    Column<Promise> promises;
    Held held;
    std::size_t done = 0;  // By a run() that timed out.
    bool needs_gpu = false;
};

struct StreamNode : ParentsNode {
    static constexpr const char* name = "triggered::Stream";

    [[nodiscard]] virtual bool is_cuda() const noexcept = 0;
    [[nodiscard]] virtual Executor executor() const noexcept = 0;
    // It fires the script, or throws and leaves it.
    virtual void submit(Script& script) = 0;
    virtual void launch(std::function<void()> function) = 0;
    virtual bool synchronize(Timeout timeout) = 0;

    [[nodiscard]] virtual bool orders_remote_writes() const noexcept { return true; }
    // For a wait that nothing flushes after. Throws if a payload that came before its end could still be unseen.
    void require_order(const char* call, const char* waiter) const;

    // For its kernels.
    virtual void* address_of(Block& block, void* inside) = 0;
    virtual std::shared_ptr<Block> allocate_zeroed(std::size_t size) = 0;
};

std::shared_ptr<StreamNode> make_host_stream();
std::shared_ptr<StreamNode> make_cuda_stream(int gpu);
std::shared_ptr<StreamNode> borrow_cuda_stream(void* handle);

}  // namespace anyverbs::detail
