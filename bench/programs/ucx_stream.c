// UCX's tagged messages under the workloads of `anyverbs bench`, which ucx_perftest lacks: cold buffers, and a receiver
// that reads them. The window, the buffers and their order are as docs/bench.md gives them.
// Usage: ucx_stream CPU PEER_CPU BYTES MESSAGES COLD_BYTES CONSUME. Either of the last two may be 0.
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { window_bytes = 4 << 20, max_window = 128, line_bytes = 64, content = 0x5a };

struct Side {
    int sends, consumes, socket;
    size_t size, window, count, step, place;
    char* buffers;
    ucp_worker_h worker;
    ucp_ep_h peer;
};

static void require(int succeeded, const char* what) {
    if (succeeded) return;
    fprintf(stderr, "ucx_stream: %s failed\n", what);
    exit(EXIT_FAILURE);
}

static size_t gcd(size_t a, size_t b) { return b == 0 ? a : gcd(b, a % b); }

static void make_buffers(struct Side* side, size_t cold_bytes) {
    side->window = window_bytes / side->size;
    side->window = side->window < 2 ? 2 : side->window > max_window ? max_window : side->window;
    side->count = cold_bytes != 0 ? cold_bytes / side->size : side->consumes ? side->window : 1;
    side->step = side->count * 618 / 1000;
    while (gcd(side->step, side->count) != 1) ++side->step;
    side->buffers = mmap(NULL, side->count * side->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(side->buffers != MAP_FAILED, "mmap");
    memset(side->buffers, side->sends ? content : 0, side->count * side->size);
}

static void connect_workers(struct Side* side) {
    ucp_context_h context;
    const ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    require(ucp_init(&features, NULL, &context) == UCS_OK, "ucp_init");
    require(ucp_worker_create(context, &(ucp_worker_params_t){0}, &side->worker) == UCS_OK, "ucp_worker_create");
    ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    require(ucp_worker_query(side->worker, &own) == UCS_OK, "ucp_worker_query");
    char address[4096];
    require(write(side->socket, own.address, own.address_length) > 0, "write");
    require(read(side->socket, address, sizeof address) > 0, "read");
    const ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void*)address};
    require(ucp_ep_create(side->worker, &peer, &side->peer) == UCS_OK, "ucp_ep_create");
}

static void consume(const char* buffer, size_t size) {
    const uint64_t* words = (const uint64_t*)buffer;
    uint64_t sums[8] = {0};
    for (size_t at = 0; at < size / 8; at += 8) {
#pragma GCC unroll 8
        for (size_t i = 0; i < 8; ++i) sums[i] += words[at + i];
    }
    for (size_t i = 0; i < 8; ++i) require(sums[i] == size / line_bytes * 0x0101010101010101 * content, "the checksum");
}

static void stream(struct Side* side, size_t messages) {
    const ucp_request_param_t plain = {0};
    void* requests[max_window] = {0};
    char* buffers[max_window] = {0};
    for (size_t i = 0; i < messages + side->window; ++i) {
        const size_t slot = i % side->window;
        if (requests[slot] != NULL) {
            ucs_status_t status;
            while ((status = ucp_request_check_status(requests[slot])) == UCS_INPROGRESS) {
                ucp_worker_progress(side->worker);
            }
            require(status == UCS_OK, "a message");
            ucp_request_free(requests[slot]);
        }
        if (buffers[slot] != NULL && side->consumes) consume(buffers[slot], side->size);
        requests[slot] = buffers[slot] = NULL;
        if (i >= messages) continue;
        buffers[slot] = side->buffers + side->place * side->size;
        side->place = (side->place + side->step) % side->count;
        requests[slot] = side->sends ? ucp_tag_send_nbx(side->peer, buffers[slot], side->size, 1, &plain)
                                     : ucp_tag_recv_nbx(side->worker, buffers[slot], side->size, 1, ~0UL, &plain);
        require(!UCS_PTR_IS_ERR(requests[slot]), "posting");
    }
}

// Goes on making progress, because the peer may still need some.
static void meet(const struct Side* side) {
    char byte = 0;
    require(write(side->socket, &byte, 1) == 1, "write");
    while (recv(side->socket, &byte, 1, MSG_DONTWAIT) < 0) ucp_worker_progress(side->worker);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int main(int argc, char** argv) {
    require(argc == 7, "finding CPU PEER_CPU BYTES MESSAGES COLD_BYTES CONSUME");
    const size_t size = strtoul(argv[3], NULL, 10), messages = strtoul(argv[4], NULL, 10);
    require(size > 0 && size % line_bytes == 0 && size <= 64 << 20, "finding whole cache lines, up to 64 MiB,");
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0, "socketpair");
    const pid_t child = fork();
    require(child >= 0, "fork");
    const int sends = child != 0;
    if (!sends) prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(ends[!sends]);
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[sends ? 1 : 2]), &cpus);
    require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "sched_setaffinity");

    struct Side side = {.sends = sends, .consumes = !sends && atoi(argv[6]), .socket = ends[sends], .size = size};
    make_buffers(&side, strtoul(argv[5], NULL, 10));
    connect_workers(&side);
    stream(&side, messages / 10 + 1);
    meet(&side);
    const double start = now();
    stream(&side, messages);
    meet(&side);
    if (!sends) return EXIT_SUCCESS;
    printf("bytes_per_second %f\n", (double)(size * messages) / (now() - start));
    int status = 0;
    require(wait(&status) == child && status == 0, "the receiver");
    return EXIT_SUCCESS;
}
