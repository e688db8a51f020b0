#include "nic/memory/foreign_memory.hpp"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "nic/base/explain.hpp"
#include "nic/base/refusal.hpp"
#include "nic/memory/address_space.hpp"
#include "nic/memory/io_vector.hpp"

namespace anyverbs::nic {
namespace {

// Empties the processor's write-combining buffers.
void fence_device_stores() noexcept {
#if defined(__x86_64__)
    asm volatile("sfence" ::: "memory");
#elif defined(__aarch64__)
    asm volatile("dsb sy" ::: "memory");
#else
    __sync_synchronize();
#endif
}

// A read does not pass the writes before it on the bus, so they have arrived when it returns.
void copy_across_bus(std::byte* to, const std::byte* from, std::size_t length) noexcept {
    const std::size_t body = length - tail_length(address_of(to), length);
    copy_bytes(to, from, body);
    fence_device_stores();
    copy_in_order(to + body, from + body, length - body);
    fence_device_stores();
    static_cast<void>(__atomic_load_n(reinterpret_cast<const char*>(to) + length - 1, __ATOMIC_SEQ_CST));
}

class MappedMemory final : public ForeignMemory {
public:
    // False leaves the reason in errno. The mapping keeps the memory, whatever becomes of the descriptor.
    bool map(const DmaBufPart& part, bool writable) noexcept {
        const std::uint64_t slack = part.offset % page_size();
        void* pages = mmap(nullptr, part.length + slack, writable ? PROT_READ | PROT_WRITE : PROT_READ, MAP_SHARED,
                           part.file, static_cast<off_t>(part.offset - slack));
        if (pages == MAP_FAILED) return false;
        pages_ = {pages, {part.length + slack}};
        address_ = address_of(pages) + slack;
        return true;
    }
    void use_plainly_if_possible(std::uint64_t length, bool writable) noexcept {
        if (fault_in(address_, length, writable)) reach_ = Reach::plain;
    }

    bool gather(std::uint64_t address, std::byte* to, std::uint32_t length, std::uint32_t) const noexcept override {
        return try_copy<copy_in_order>(to, to_pointer(address), length);
    }
    bool scatter(std::uint64_t address, const std::byte* from, std::uint32_t length,
                 std::uint32_t) const noexcept override {
        return survives<copy_across_bus>(to_pointer(address), from, std::size_t{length});
    }

private:
    struct Unmap {
        std::size_t length;
        void operator()(void* pages) const noexcept { munmap(pages, length); }
    };
    std::unique_ptr<void, Unmap> pages_{nullptr, {0}};
};

class CopiedMemory final : public ForeignMemory {
public:
    CopiedMemory(GpuCopier& copier, const cuda::Range& range) : copier_(copier), target_{range} {
        reach_ = Reach::copied;
        address_ = range.address;
        copier.open(target_);
    }
    ~CopiedMemory() override { copier_.close(target_); }

    bool gather(std::uint64_t address, std::byte* to, std::uint32_t length,
                std::uint32_t for_qpn) const noexcept override {
        return in_parts(length, [&](std::uint32_t done, std::uint32_t part) {
            return copier_.read(target_, address + done, to + done, part, for_qpn);
        });
    }
    bool scatter(std::uint64_t address, const std::byte* from, std::uint32_t length,
                 std::uint32_t) const noexcept override {
        return in_parts(length, [&](std::uint32_t done, std::uint32_t part) {
            return copier_.write(target_, address + done, from + done, part);
        });
    }
    [[nodiscard]] bool is_lost() const noexcept override { return copier_.is_lost(target_); }

private:
    template <class Copy>
    [[nodiscard]] bool in_parts(std::uint32_t length, Copy copy) const noexcept {
        for (std::uint32_t done = 0; done < length; done += GpuCopier::longest_copy) {
            if (is_lost() || !copy(done, std::min(length - done, GpuCopier::longest_copy))) return false;
        }
        return true;
    }

    GpuCopier& copier_;
    mutable GpuCopier::Target target_;
};

bool is_dma_buf(int file) noexcept {
    struct statfs system {};
    return fstatfs(file, &system) == 0 && system.f_type == DMA_BUF_MAGIC;
}

}  // namespace

void DmaBufPart::check() const {
    struct stat status {};
    if (file == -1) throw OverLimit(EBADF, "the descriptor is -1");
    if (fstat(file, &status) != 0) refuse(EBADF, "descriptor {} is not open", file);
    const auto size = static_cast<std::uint64_t>(status.st_size);
    if (!is_dma_buf(file) && !S_ISREG(status.st_mode))
        refuse(EINVAL, "descriptor {} is neither a dma-buf nor a file, such as a memfd, to stand for one", file);
    if (length == 0 || offset > size || length > size - offset)
        refuse(EINVAL, "{} bytes from offset {} are not one or more of the {} that descriptor {} has", length, offset,
               size, file);
}

std::shared_ptr<ForeignMemory> ForeignMemory::of_dma_buf(GpuCopier& copier, const DmaBufPart& part, bool writable,
                                                         std::uint64_t pointer) {
    part.check();
    install_fault_guard();
    std::shared_ptr<ForeignMemory> memory;
    if (auto mapped = std::make_shared<MappedMemory>(); mapped->map(part, writable)) {
        mapped->use_plainly_if_possible(part.length, writable);
        memory = std::move(mapped);
    } else if (const int error = errno; const auto range = cuda::Range::find(pointer, part.length)) {
        memory = std::make_shared<CopiedMemory>(copier, *range);
    } else {
        refuse(
            error == ENOMEM ? ENOMEM : EOPNOTSUPP,
            "descriptor {} cannot be mapped{}: {}. For a GPU's memory, give its device pointer as the iova, or use a "
            "driver for CUDA 13.3 or later",
            part.file, writable ? " for writing" : "", std::strerror(error));
    }
    memory->is_imitation = !is_dma_buf(part.file);
    return memory;
}

std::shared_ptr<ForeignMemory> ForeignMemory::of_pointer(GpuCopier& copier, std::uint64_t address, std::uint64_t length,
                                                         bool writable) {
    const std::optional<cuda::Range> range = cuda::Range::find(address, length);
    if (!range) return nullptr;
    install_fault_guard();
    auto mapped = std::make_shared<MappedMemory>();
    if (const Descriptor file = range->export_pages();
        file && mapped->map({file.get(), address % page_size(), length}, writable))
        return mapped;
    return std::make_shared<CopiedMemory>(copier, *range);
}

}  // namespace anyverbs::nic
