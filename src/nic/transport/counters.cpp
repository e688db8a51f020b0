#include "nic/transport/counters.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>

#include "nic/base/libc_hooks.hpp"
#include "nic/protocol/directory.hpp"

namespace anyverbs::nic {

static_assert(std::tuple_size_v<settings::AllWorkers> == max_workers + 1);  // The last is the control worker.
static_assert(settings::counts_apart == apart);

Counters CounterMemory::shared() const noexcept { return sum_of(workers(), place_ ? place_->visitors : nullptr); }

Counters CounterMemory::sum() const noexcept { return shared() += difference_; }

void CounterMemory::clear() noexcept { difference_ -= sum(); }

// If the kernel refuses, the old memory stays, and the sum is still right.
void CounterMemory::move_to(const std::optional<Sharing::Place>& place) noexcept {
    difference_ += shared();
    direct_call(SYS_mmap, memory_.as(), memory_.length(), PROT_READ | PROT_WRITE,
                MAP_FIXED | (place ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS), place ? place->file->get() : -1,
                place ? place->offset : 0);
    place_ = place;
    difference_ -= shared();
}

}  // namespace anyverbs::nic
