// A stream that is a thread.
#include <pthread.h>
#include <sys/prctl.h>

#include <condition_variable>
#include <csignal>
#include <thread>

#include "api/triggered/stream.hpp"
#include "api/waiting.hpp"

namespace anyverbs::detail {
namespace {

// All that was submitted while the thread was busy. Two of these take turns, so that their room is reused.
struct Backlog {
    struct Call {
        std::size_t after;  // That many operations.
        std::function<void()> function;
    };

    [[nodiscard]] bool empty() const { return operations.empty() && calls.empty(); }
    void clear() {
        operations.clear();
        calls.clear();
        held.clear();
    }

    std::vector<triggered::Operation> operations;
    std::vector<Call> calls;
    Held held;
};

// The thread shares it, since one of the stream's own functions may close the stream.
struct Worker {
    void serve() {
        prctl(PR_SET_TIMERSLACK, 1000);  // By default every nap of a wait would last 50 microseconds longer.
        Backlog taken;
        std::unique_lock lock(mutex);
        for (;;) {
            wake.wait(lock, [&] { return stopping || !backlog.empty(); });
            if (stopping) return;
            std::swap(taken, backlog);
            const std::uint64_t goal = submitted;
            lock.unlock();
            std::exception_ptr thrown;
            try {
                run(taken);
            } catch (...) {
                thrown = std::current_exception();
                if (!thrown) throw;  // The function has ended the thread.
            }
            taken.clear();
            lock.lock();
            finished = goal;
            failure = thrown;
            progress.notify_all();
            if (failure) return;
        }
    }

    void run(const Backlog& taken) const {
        auto call = taken.calls.begin();
        for (std::size_t done = 0; !stopping; ++done) {
            for (; call != taken.calls.end() && call->after == done && !stopping; ++call) call->function();
            if (done == taken.operations.size()) return;
            ring::await(UINT64_MAX, [&] { return stopping || taken.operations[done].try_run(); });
        }
    }

    std::mutex mutex;
    std::condition_variable wake;
    std::condition_variable progress;
    Backlog backlog;
    std::uint64_t submitted = 0;
    std::uint64_t finished = 0;
    std::exception_ptr failure;
    std::atomic<bool> stopping{false};
};

class HostStream final : public StreamNode {
public:
    HostStream() {
        thread_ = std::make_unique<std::thread>(start_thread([worker = worker_] { worker->serve(); }));
    }

    ~HostStream() override {
        if (is_inherited()) {  // A child of fork() has no such thread.
            static_cast<void>(thread_.release());
            abandon(worker_);
            return;
        }
        {
            const std::lock_guard guard(worker_->mutex);
            worker_->stopping = true;
        }
        worker_->wake.notify_one();
        is_own_thread() ? thread_->detach() : thread_->join();
    }

    [[nodiscard]] bool is_cuda() const noexcept override { return false; }
    [[nodiscard]] Executor executor() const noexcept override { return serial_; }

    void submit(Script& script) override {
        if (script.operations.empty()) return script.reset();
        add([&](Backlog& backlog) {
            backlog.held.insert(backlog.held.end(), script.held.begin(), script.held.end());
            backlog.operations.insert(backlog.operations.end(), script.operations.begin(), script.operations.end());
            script.mark_fired(executor());
        });
    }

    void launch(std::function<void()> function) override {
        add([&](Backlog& backlog) { backlog.calls.push_back({backlog.operations.size(), std::move(function)}); });
    }

    bool synchronize(Timeout timeout) override {
        if (is_own_thread()) fail(name, EDEADLK, "a function cannot wait for the stream that runs it");
        std::unique_lock lock(worker_->mutex);
        const std::uint64_t goal = worker_->submitted;
        const auto is_over = [&] { return worker_->failure || worker_->finished >= goal; };
        const bool over = worker_->progress.wait_until(lock, Deadline(timeout).end(), is_over);
        if (worker_->failure) std::rethrow_exception(worker_->failure);
        return over;
    }

    void* address_of(Block& /*block*/, void* inside) override { return inside; }
    std::shared_ptr<Block> allocate_zeroed(std::size_t size) override {
        return allocate_block(size, triggered::Placement::host);
    }

private:
    [[nodiscard]] bool is_own_thread() const { return thread_->get_id() == std::this_thread::get_id(); }

    template <class Append>
    void add(const Append& append) {
        {
            const std::lock_guard guard(worker_->mutex);
            if (worker_->failure) std::rethrow_exception(worker_->failure);
            append(worker_->backlog);
            ++worker_->submitted;
        }
        worker_->wake.notify_one();
    }

    // Above every address, so that it is no CUDA handle, and never used again.
    static inline std::atomic<Executor> next_serial{UINTPTR_MAX / 2 + 1};

    std::shared_ptr<Worker> worker_ = std::make_shared<Worker>();
    std::unique_ptr<std::thread> thread_;
    Executor serial_ = next_serial++;
};

}  // namespace

std::shared_ptr<StreamNode> make_host_stream() { return std::make_shared<HostStream>(); }

}  // namespace anyverbs::detail
