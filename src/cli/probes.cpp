// The experiments run in processes that are about to be killed, so they release nothing.
#include "cli/probes.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <stdexcept>
#include <thread>

#include "cli/verbs.hpp"

namespace anyverbs::cli {
namespace {

constexpr std::uint64_t pattern = 0x0123'4567'89ab'cdef;

int descriptor(int result, const char* call) { return static_cast<int>(checked(result, call)); }

int make_memfd() {
    const int file = descriptor(memfd_create("anyverbs-doctor", 0), "memfd_create");
    checked(ftruncate(file, sizeof pattern), "ftruncate");
    return file;
}

volatile std::uint64_t* map_word(int file) {
    void* address = mmap(nullptr, sizeof pattern, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    checked(address == MAP_FAILED ? -1 : 0, "mmap");
    return static_cast<std::uint64_t*>(address);
}

void expect_same_memory(int first, int second) {
    *map_word(first) = pattern;
    if (*map_word(second) != pattern) throw std::runtime_error("two mappings of one file differ");
}

std::array<int, 2> connect_to_self() {
    // Binding with no name makes the kernel choose a free abstract one.
    sockaddr_un name{.sun_family = AF_UNIX};
    auto* address = reinterpret_cast<sockaddr*>(&name);
    socklen_t length = sizeof name;
    const int listener = descriptor(socket(AF_UNIX, SOCK_SEQPACKET, 0), "socket");
    checked(bind(listener, address, sizeof name.sun_family), "bind");
    checked(getsockname(listener, address, &length), "getsockname");
    checked(listen(listener, 1), "listen");
    const int client = descriptor(socket(AF_UNIX, SOCK_SEQPACKET, 0), "socket");
    checked(connect(client, address, length), "connect");
    return {client, descriptor(accept(listener, nullptr, nullptr), "accept")};
}

int pass_descriptor(int file, int sender, int receiver) {
    char byte = 0;
    iovec data{&byte, 1};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof file)> control{};
    msghdr message{.msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
    auto* header = reinterpret_cast<cmsghdr*>(control.data());
    header->cmsg_len = CMSG_LEN(sizeof file);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &file, sizeof file);
    checked(sendmsg(sender, &message, 0), "sendmsg");
    checked(recvmsg(receiver, &message, 0), "recvmsg");
    if (message.msg_controllen == 0) throw std::runtime_error("the descriptor was dropped on the way");
    std::memcpy(&file, CMSG_DATA(header), sizeof file);
    return file;
}

bool is_listed_in_maps(const volatile void* address) {
    std::ifstream maps("/proc/self/maps");
    checked(maps ? 0 : -1, "/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        if (std::stoull(line, nullptr, 16) == reinterpret_cast<std::uintptr_t>(address)) return true;
    }
    return false;
}

}  // namespace

Outcome probe_shared_ring() {
    const Child child([] {
        const int file = make_memfd();
        const auto [client, server] = connect_to_self();
        expect_same_memory(file, pass_descriptor(file, client, server));
    });
    return child.outcome();
}

Outcome probe_reopening() {
    const Child child([] {
        const int file = make_memfd();
        if (!is_listed_in_maps(map_word(file))) throw std::runtime_error("/proc/self/maps omits a shared mapping");
        const std::string path = "/proc/self/fd/" + std::to_string(file);
        expect_same_memory(file, descriptor(open(path.c_str(), O_RDWR), "/proc/self/fd"));
    });
    return child.outcome();
}

Outcome probe_direct_copy(bool with_ptracer) {
    std::uint64_t word = 0;  // At the same address in both children.
    const Child target([with_ptracer] {
        // Without Yama this fails and is not needed: the copy decides.
        if (with_ptracer) prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    });
    if (!target.outcome().ok()) return target.outcome();

    const Child initiator([&] {
        std::uint64_t value = pattern;
        const iovec local{&value, sizeof value};
        const iovec remote{&word, sizeof word};
        checked(process_vm_writev(target.pid(), &local, 1, &remote, 1, 0), "process_vm_writev");
        value = 0;
        checked(process_vm_readv(target.pid(), &local, 1, &remote, 1, 0), "process_vm_readv");
        if (value != pattern) throw std::runtime_error("the bytes read back differ from those written");
    });
    return initiator.outcome();
}

Outcome probe_thread() {
    const Child child([] { std::thread([] {}).join(); });
    return child.outcome();
}

Outcome probe_queue_pair() {
    const Child child([] {
        setenv("ANYVERBS_EXPLAIN", "1", 1);
        // Every kind needs the same of the machine, but EFA has no UC.
        setenv("ANYVERBS_NIC", "generic", 1);
        const auto made = [](auto* object, const char* call) {
            checked(object != nullptr ? 0 : -1, call);
            return object;
        };
        // The process ends without destroying any of this.
        const Verbs verbs;
        ibv_context* context =
            made(verbs.open_device(*made(verbs.get_device_list(nullptr), "ibv_get_device_list")), "ibv_open_device");
        ibv_cq* cq = made(verbs.create_cq(context, 1, nullptr, nullptr, 0), "ibv_create_cq");
        ibv_qp_init_attr wanted{.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UC};
        ibv_qp* qp = made(verbs.create_qp(made(verbs.alloc_pd(context), "ibv_alloc_pd"), &wanted), "ibv_create_qp");
        ibv_gid_entry own{};
        verbs.query_gid(context, 1, 0, &own, 0, sizeof own);
        ibv_port_attr port{};
        verbs.query_port(context, 1, reinterpret_cast<_compat_ibv_port_attr*>(&port));
        ibv_qp_attr attributes{.qp_state = IBV_QPS_INIT,
                               .path_mtu = IBV_MTU_256,
                               .dest_qp_num = qp->qp_num,
                               .ah_attr = {.grh = {.dgid = own.gid}, .dlid = port.lid, .is_global = 1, .port_num = 1},
                               .port_num = 1};
        checked(-verbs.modify_qp(qp, &attributes, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
                "ibv_modify_qp");
        attributes.qp_state = IBV_QPS_RTR;
        checked(-verbs.modify_qp(qp, &attributes,
                                 IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN),
                "ibv_modify_qp");
    });
    return child.outcome();
}

}  // namespace anyverbs::cli
