#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "api/triggered/block.hpp"
#include "api/triggered/cuda.hpp"

namespace anyverbs {

using namespace detail;

namespace {

// CUDA registers a page only once, so no two blocks may share one.
struct TakenPages {
    struct Taken {
        Block block;
        std::size_t users = 0;
    };

    // A block that starts at the same place is shared only if `shares`.
    std::shared_ptr<Block> take(Block wanted, bool shares) {
        std::unique_lock lock(mutex);
        if (mutex.mend()) abandon(blocks);
        auto found = blocks.lower_bound(wanted.start + round_up(wanted.size, page_size()));
        if (found != blocks.begin() && (--found, found->first + found->second.block.size > wanted.start)) {
            if (!shares) fail(MemoryNode::name, EEXIST, "some of these pages are in another Memory. Use that one");
        } else {
            const auto start = wanted.start;
            found = blocks.emplace(start, Taken{std::move(wanted)}).first;
        }
        ++found->second.users;
        lock.unlock();
        return {&found->second.block, [this](Block* block) { release(*block); }};
    }

    void release(Block& block) {
        std::shared_ptr<const void> keep;  // Releasing it may run anything, so that waits until the lock is free.
        const std::lock_guard guard(mutex);
        if (mutex.mend()) abandon(blocks);
        const auto found = blocks.find(block.start);
        if (found == blocks.end() || &found->second.block != &block || --found->second.users != 0) return;
        keep = std::move(block.keep);
        blocks.erase(found);
    }

    Mutex mutex;
    std::map<std::byte*, Taken> blocks;
};

TakenPages& taken_pages() {
    static auto& pages = *new TakenPages;  // Memory may be released after static objects are gone.
    return pages;
}

void check_size(std::size_t size) {
    if (size == 0) fail(MemoryNode::name, EINVAL, "it needs at least one byte");
    check_limit(MemoryNode::name, "size", size, PTRDIFF_MAX, "an address space");
}

triggered::Memory owner_of_block(std::shared_ptr<Block> block, std::size_t size) {
    auto node = std::make_shared<MemoryNode>();
    node->block = std::move(block);
    node->block->is_users = true;
    node->size = size;
    triggered::Memory memory;
    Inside::set(memory, node->block->start, node);
    return memory;
}

std::uint32_t* word_for_cpu(const triggered::Memory& memory, std::size_t offset) {
    const auto& node = node_of<MemoryNode>(memory);
    if (node.block->kind == Block::Kind::gpu) {
        fail(MemoryNode::name, EFAULT, "the CPU cannot reach this GPU memory. Placement::gpu gives some that it can");
    }
    return node.words(MemoryNode::name, offset);
}

}  // namespace

std::size_t detail::page_size() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

std::shared_ptr<Block> detail::allocate_block(std::size_t size, triggered::Placement placement) {
    if (placement != triggered::Placement::host) {
        try {
            return allocate_mapped_on_gpu(size);
        } catch (const Error&) {
            if (placement != triggered::Placement::prefer_gpu) throw;
        }
    }
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) fail(MemoryNode::name, ENOMEM, "{} bytes cannot be mapped", size);
    const std::shared_ptr<void> mapping(start, [size](void* mapped) { munmap(mapped, size); });
    return taken_pages().take({Block::Kind::host, static_cast<std::byte*>(start), size, mapping}, false);
}

std::shared_ptr<Block> detail::device_pages(void* inside, std::size_t size, bool is_io) {
    const std::size_t slack = reinterpret_cast<std::uintptr_t>(inside) % page_size();
    return taken_pages().take({is_io ? Block::Kind::io : Block::Kind::host, static_cast<std::byte*>(inside) - slack,
                               round_up(slack + size, page_size())},
                              true);
}

std::uint32_t* MemoryNode::words(const char* call, std::size_t offset, std::size_t length) const {
    if (offset % 4 != 0 || length % 4 != 0) {
        fail(call, EINVAL, "the offset is {} and the length {}, but both must be multiples of 4", offset, length);
    }
    part(offset, length, size, rest);
    return reinterpret_cast<std::uint32_t*>(block->start + offset);
}

namespace triggered {

Memory::Memory(std::size_t size, Placement placement) {
    check_size(size);
    *this = owner_of_block(allocate_block(size, placement), size);
}

Memory Memory::in_place(MutableBytes memory, std::shared_ptr<const void> keep) {
    check_size(memory.size());
    if (const std::size_t into = reinterpret_cast<std::uintptr_t>(memory.data()) % page_size(); into != 0) {
        fail("Memory::in_place", EINVAL, "it starts {} bytes into a page, and must start on one", into);
    }
    return owner_of_block(taken_pages().take({Block::Kind::host, memory.data(), memory.size(), std::move(keep)}, false),
                          memory.size());
}

Memory Memory::on_gpu(void* start, std::size_t size, std::shared_ptr<const void> keep) {
    constexpr const char* call = "Memory::on_gpu";
    constexpr unsigned device_memory = 2;
    check_size(size);
    const auto address = reinterpret_cast<cuda::Address>(start);
    if (address % 4 != 0) fail(call, EINVAL, "{:#x} is not a multiple of 4", address);
    const cuda::Current current(cuda::default_context());
    for (const cuda::Address end : {address, address + size - 1}) {
        unsigned type = 0;
        unsigned managed = 0;
        if (cuda::driver().pointer_attribute(&type, cuda::memory_type, end) != 0 || type != device_memory) {
            fail(call, EFAULT, "{:#x} is not GPU memory. Memory::in_place() takes host memory", end);
        }
        if (cuda::driver().pointer_attribute(&managed, cuda::is_managed, end) == 0 && managed != 0) {
            fail(call, EINVAL, "{:#x} is managed memory, which stream operations cannot use", end);
        }
    }
    Block block{Block::Kind::gpu, static_cast<std::byte*>(start), size, std::move(keep), address};
    return owner_of_block(std::make_shared<Block>(std::move(block)), size);
}

std::size_t Memory::size() const { return node_of<MemoryNode>(*this).size; }

Placement Memory::placement() const { return node_of<MemoryNode>(*this).block->placement(); }

MutableBytes Memory::bytes() const {
    const auto& node = node_of<MemoryNode>(*this);
    return node.block->kind == Block::Kind::gpu ? MutableBytes() : MutableBytes(node.block->start, node.size);
}

std::uint32_t Memory::load(std::size_t offset) const { return ring::load(word_for_cpu(*this, offset)); }

void Memory::store(std::size_t offset, std::uint32_t value) { ring::store_through(word_for_cpu(*this, offset), value); }

MemoryRegion Memory::region(const ProtectionDomain& domain, Access access) const {
    const auto& node = node_of<MemoryNode>(*this);
    if (!node.block->is_on_gpu()) return {domain, bytes(), access, node.block};
    return {domain, {reinterpret_cast<void*>(node.block->gpu_start), node.size}, access, node.block};
}

}  // namespace triggered
}  // namespace anyverbs
