#include "nic/memory/gpu_copier.hpp"

#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <utility>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/threads.hpp"
#include "nic/memory/io_vector.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::uint64_t most_patience_ns = 1'000'000'000;
constexpr std::uint64_t wait_worth_telling_ns = 2'000'000'000;

thread_local bool was_late = false;

void explain_lateness() noexcept {
    complain(
        "a copy to or from GPU memory is held up in CUDA. A call that waits for the whole GPU, such as cudaFree or the "
        "loading of a kernel, does that: make none while a kernel waits for the network, and set "
        "CUDA_MODULE_LOADING=EAGER");
}

}  // namespace

void GpuCopier::open(Target& target) {
    constexpr unsigned non_blocking = 1;
    constexpr unsigned portable = 1;
    const cuda::Driver& driver = target.range.driver;
    const cuda::Current current(driver, target.range.context);
    unsigned long long context = 0;
    int error = driver.context_id(target.range.context, &context);
    std::unique_lock lock(shared_.mutex);
    if (staging_.as() == nullptr) staging_ = Mapping(pinned_size);
    target.stream = shared_.streams[context];
    if (error == 0 && target.stream == nullptr) {
        lock.unlock();
        // Another context may have pinned it, and copies work without.
        driver.register_host(staging_.as(), pinned_size, portable);
        error = driver.create_stream(&target.stream, non_blocking);
        lock.lock();
        if (error == 0) shared_.streams[context] = target.stream;
    }
    if (error != 0) refuse(EIO, "CUDA gives error {} for a stream with which to reach the GPU's memory", error);
    const auto body = [](void* self) -> void* { return static_cast<GpuCopier*>(self)->serve(), nullptr; };
    pthread_t thread = shared_.thread.value_or(pthread_t{});
    if (!shared_.thread && !start_passing_thread(body, this, &thread))
        refuse(EAGAIN, "no thread can be started to reach the GPU's memory. Raise `ulimit -u`");
    shared_.thread = thread;
    target.generation = generation_;
    ++targets_;
}

void GpuCopier::close(Target& target) noexcept {
    if (target.generation != generation_) return;
    target.has_failed = true;
    const auto is_its = [&](const Job& job) { return job.target == &target; };
    wait_for([&] {
        const std::lock_guard guard(shared_.mutex);
        return std::ranges::none_of(shared_.jobs, is_its);
    });
    std::unique_lock lock(shared_.mutex);
    const std::optional<pthread_t> idle = --targets_ == 0 ? std::exchange(shared_.thread, std::nullopt) : std::nullopt;
    shared_.news.notify_all();
    lock.unlock();
    if (idle) pthread_join(*idle, nullptr);
}

GpuCopier::Ticket GpuCopier::add(Job job, const std::byte* from) noexcept try {
    std::unique_lock lock(shared_.mutex);
    const auto start = [&] {
        const bool fits = shared_.staged % staging_size + job.length <= staging_size;
        return fits ? shared_.staged : round_up<std::uint64_t>(shared_.staged, staging_size);
    };
    const auto has_room = [&] {
        return job.bytes != nullptr || start() + job.length - shared_.released <= staging_size;
    };
    for (bool is_punctual = true; is_punctual && !has_room(); lock.lock()) {
        const Ticket oldest = done_ + 1;
        lock.unlock();
        is_punctual = await(oldest);
    }
    if (!has_room()) {
        job.spill.resize(job.length);
        job.bytes = job.spill.data();
    } else if (job.bytes == nullptr) {
        job.bytes = staging_.as() + start() % staging_size;
        shared_.staged = round_up<std::uint64_t>(start() + job.length, cache_line);
    }
    job.staging_end = shared_.staged;
    if (job.is_write) copy_bytes(job.bytes, from, job.length);
    if (job.is_write && join_last(job)) return queued_;
    if (shared_.jobs.empty()) busy_since_ns_ = now_ns();
    shared_.jobs.push_back(std::move(job));
    shared_.news.notify_one();
    return ++queued_;
} catch (const std::bad_alloc&) {
    return 0;
}

// Each call of CUDA costs microseconds, so the pieces of one message share one.
bool GpuCopier::join_last(const Job& job) noexcept {
    const bool has_same_writer = pthread_equal(std::exchange(shared_.last_writer, pthread_self()), pthread_self()) != 0;
    if (!has_same_writer || shared_.jobs.size() == shared_.taken || sealed_ == queued_) return false;
    Job& last = shared_.jobs.back();
    if (!last.is_write || last.target != job.target || last.address + last.length != job.address ||
        last.bytes + last.length != job.bytes || !job.spill.empty())
        return false;
    last.length += job.length;
    last.staging_end = job.staging_end;
    return true;
}

bool GpuCopier::write(Target& target, std::uint64_t address, const std::byte* from, std::uint32_t length) noexcept {
    ++changes_;
    return add({.target = &target, .address = address, .length = length, .is_write = true}, from) != 0;
}

// Several messages may be under way, so after its first guess it reads further ahead the longer that one has gone on.
bool GpuCopier::read(Target& target, std::uint64_t address, std::byte* to, std::uint32_t length,
                     std::uint32_t for_qpn) noexcept {
    constexpr std::uint64_t growth = 8;
    ReadAhead& ahead = shared_.ahead;
    const std::unique_lock lock(ahead.mutex, std::try_to_lock);
    if (!lock || for_qpn == 0) return await_read({.target = &target, .address = address, .length = length, .to = to});
    const std::uint64_t changes = changes_;
    const bool has_changed = std::exchange(ahead.changes, changes) != changes;
    const bool goes_on = std::exchange(ahead.qpn, for_qpn) == for_qpn && ahead.next == address;
    if (!goes_on || has_changed) {
        ahead.left = {};
        ahead.streak = 0;
    }
    if (ahead.left.size() < length) {
        ahead.left = {};
        const std::uint64_t most =
            std::min<std::uint64_t>(longest_copy, target.range.address + target.range.length - address);
        const std::uint64_t guess = std::max<std::uint64_t>(likely_length_.exchange(0), growth * ahead.streak);
        const auto wanted = static_cast<std::uint32_t>(std::max<std::uint64_t>(length, std::min(guess, most)));
        std::byte* const place = staging_.as() + staging_size;
        if (!await_read({.target = &target, .address = address, .length = wanted, .bytes = place})) return false;
        ahead.left = {place, wanted};
    }
    copy_bytes(to, ahead.left.data(), length);
    ahead.left = ahead.left.subspan(length);
    ahead.next = address + length;
    ahead.streak += length;
    return true;
}

bool GpuCopier::await_read(Job job) noexcept {
    const Target& target = *job.target;
    was_late = is_late();
    const Ticket ticket = was_late ? 0 : add(std::move(job), nullptr);
    if (ticket == 0) return false;
    sealed_ = ticket;
    if (!await(ticket)) {
        const std::lock_guard guard(shared_.mutex);
        was_late = done_ < ticket;
        if (was_late) shared_.jobs[ticket - done_ - 1].to = nullptr;
    }
    return !was_late && !target.has_failed;
}

bool GpuCopier::take_lateness() noexcept { return std::exchange(was_late, false); }

bool GpuCopier::await(Ticket ticket) const noexcept {
    constexpr std::uint64_t usual_copy_ns = 300'000;
    for (const std::uint64_t start = now_ns(); done_ < ticket;) {
        if (is_late()) return false;
        if (now_ns() - start < usual_copy_ns) {
            sched_yield();
        } else {
            sleep_ns(50'000);
        }
    }
    return true;
}

bool GpuCopier::is_late() const noexcept {
    if (done_ == queued_) return false;
    const std::uint64_t since = busy_since_ns_;
    const std::uint64_t waited = now_ns() - since;
    if (waited > wait_worth_telling_ns) explain_lateness();
    return waited > patience_ns_;
}

void GpuCopier::drain() const noexcept {
    for (const Ticket ticket = queued_; !await(ticket);) sleep_ns(1'000'000);
}

// Waking this thread takes longer than a copy of 1 MiB, so it stays awake for a while. The pieces of a write that
// nobody waits for yet are left to gather.
void GpuCopier::await_work(std::unique_lock<std::mutex>& lock) const noexcept {
    constexpr std::uint64_t gathering_ns = 30'000;
    constexpr std::uint64_t awake_ns = 500'000;
    lock.unlock();
    const std::uint64_t start = now_ns();
    while (sealed_ <= done_ && now_ns() - start < (queued_ != done_ ? gathering_ns : awake_ns)) sched_yield();
    while (!lock.try_lock()) {
        if (now_ns() - start > 2 * awake_ns) return lock.lock();
    }
}

// A job stays in the queue, and so at its address, until it is done.
void GpuCopier::serve() noexcept {
    std::vector<Job*> batch;
    for (std::unique_lock lock(shared_.mutex);; batch.clear()) {
        const auto is_dismissed = [&] {
            return !shared_.thread || pthread_equal(*shared_.thread, pthread_self()) == 0;
        };
        shared_.news.wait(lock, [&] { return is_dismissed() || !shared_.jobs.empty(); });
        if (is_dismissed()) return;
        const Target* target = shared_.jobs.front().target;
        try {
            for (auto job = shared_.jobs.begin(); job != shared_.jobs.end() && job->target == target; ++job)
                batch.push_back(&*job);
        } catch (const std::bad_alloc&) {  // The rest wait for the next round.
        }
        shared_.taken = batch.size();
        lock.unlock();
        const std::uint64_t start = now_ns();
        if (!batch.empty()) carry_out(batch);
        lock.lock();
        for (const Job* job : batch) {
            if (job->to != nullptr && !target->has_failed) copy_bytes(job->to, job->bytes, job->length);
            shared_.released = job->staging_end;
            shared_.jobs.pop_front();
        }
        // Where every copy is slow, as under Valgrind, no read would otherwise ever be in time.
        patience_ns_ = std::clamp(2 * (now_ns() - start), least_patience_ns, most_patience_ns);
        busy_since_ns_ = now_ns();
        shared_.taken = 0;
        done_ += batch.size();
        await_work(lock);
    }
}

void GpuCopier::carry_out(const std::vector<Job*>& batch) noexcept {
    Target& target = *batch.front()->target;
    if (target.has_failed || !target.range.is_still_allocated()) return void(target.has_failed = true);
    const cuda::Driver& driver = target.range.driver;
    const cuda::Current current(driver, target.range.context);
    int error = 0;
    for (const Job* job : batch) {
        if (!job->is_write) {
            error |= driver.copy_from_gpu(job->bytes, job->address, job->length, target.stream);
            continue;
        }
        // One copy promises no order among its bytes.
        const std::size_t body = job->length - tail_length(job->address, job->length);
        if (body != 0) error |= driver.copy_to_gpu(job->address, job->bytes, body, target.stream);
        error |= driver.copy_to_gpu(job->address + body, job->bytes + body, job->length - body, target.stream);
    }
    if ((driver.synchronize(target.stream) | error) != 0) target.has_failed = true;
}

// The parent's threads may have been changing the queue, so it is not taken apart.
void GpuCopier::after_fork_child() noexcept {
    if (staging_.as() == nullptr) return;
    std::construct_at(&shared_);
    ++generation_;
    targets_ = 0;
    done_ = queued_.load();
}

}  // namespace anyverbs::nic
