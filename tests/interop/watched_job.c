// A correct program, for tools that watch memory. Usage: watched_job server|client ADDRESS PORT
//
// Each side has two threads with a connection each. They touch their buffers, which come from malloc uninitialised,
// only while no request names them.
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { thread_count = 2, rounds = 4, most_bytes = 300000 };
static const size_t sizes[] = {1, 64, 1000, 20000, most_bytes};

#define REQUIRE(condition) ((condition) ? (void)0 : give_up(#condition))

static void give_up(const char* condition) {
    perror(condition);
    _exit(1);
}

struct place {
    uint64_t address;
    uint64_t key;
};

struct side {
    struct rdma_cm_id* id;
    struct ibv_mr* region;
    unsigned char* incoming;
    unsigned char* outgoing;
    struct place peer;
};

static bool is_server;

// Even rounds poll and odd ones sleep, so that both the program's threads and the NIC's deliver.
static void complete(struct side* side, bool sends, int round) {
    struct ibv_wc done;
    int count = 0;
    if (round % 2 != 0) count = sends ? rdma_get_send_comp(side->id, &done) : rdma_get_recv_comp(side->id, &done);
    for (; count == 0; usleep(50)) count = ibv_poll_cq(sends ? side->id->send_cq : side->id->recv_cq, 1, &done);
    REQUIRE(count == 1 && done.status == IBV_WC_SUCCESS);
}

static void expect_message(struct side* side) {
    REQUIRE(rdma_post_recv(side->id, NULL, side->incoming, most_bytes, side->region) == 0);
}

static void send_message(struct side* side, size_t size, int round) {
    REQUIRE(rdma_post_send(side->id, NULL, side->outgoing, size, side->region, 0) == 0);
    complete(side, true, round);
}

static void require_filled(const unsigned char* bytes, size_t size, int value) {
    for (size_t i = 0; i < size; ++i) REQUIRE(bytes[i] == (unsigned char)value);
}

static void serve_round(struct side* side, size_t size, int round) {
    unsigned char* target = side->outgoing + most_bytes;
    complete(side, false, round);
    require_filled(side->incoming, size, round);
    require_filled(target, size, round);
    memset(side->incoming, 0, size);
    memset(target, round + 1, size);
    expect_message(side);
    send_message(side, 1, round);
}

static void drive_round(struct side* side, size_t size, int round) {
    unsigned char* target = side->outgoing + most_bytes;
    const uint32_t key = (uint32_t)side->peer.key;
    memset(side->outgoing, round, size);
    REQUIRE(rdma_post_write(side->id, NULL, side->outgoing, size, side->region, 0, side->peer.address, key) == 0);
    complete(side, true, round);
    send_message(side, size, round);
    complete(side, false, round);
    expect_message(side);
    REQUIRE(rdma_post_read(side->id, NULL, target, size, side->region, 0, side->peer.address, key) == 0);
    complete(side, true, round);
    require_filled(target, size, round + 1);
}

static void* converse(void* id) {
    struct side side = {.id = id, .incoming = malloc((size_t)3 * most_bytes)};
    side.outgoing = side.incoming + most_bytes;
    side.region = ibv_reg_mr(side.id->pd, side.incoming, (size_t)3 * most_bytes,
                             IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
    REQUIRE(side.region != NULL);
    expect_message(&side);
    const struct place own = {(uintptr_t)(side.outgoing + most_bytes), side.region->rkey};
    struct rdma_conn_param parameters = {.private_data = &own,
                                         .private_data_len = sizeof own,
                                         .responder_resources = 1,
                                         .initiator_depth = 1,
                                         .retry_count = 7,
                                         .rnr_retry_count = 7};
    REQUIRE((is_server ? rdma_accept : rdma_connect)(side.id, &parameters) == 0);
    if (!is_server) memcpy(&side.peer, side.id->event->param.conn.private_data, sizeof side.peer);

    for (int round = 0; round < rounds; ++round) {
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; ++i) {
            (is_server ? serve_round : drive_round)(&side, sizes[i], round);
        }
    }
    // The client's last read has ended when this message arrives.
    is_server ? complete(&side, false, 1) : send_message(&side, 1, 1);
    rdma_disconnect(side.id);
    REQUIRE(ibv_dereg_mr(side.region) == 0);
    rdma_destroy_ep(side.id);
    free(side.incoming);
    return NULL;
}

static struct rdma_cm_id* make_endpoint(const char* address, const char* port) {
    const struct rdma_addrinfo hints = {.ai_flags = is_server ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP};
    struct rdma_addrinfo* found = NULL;
    REQUIRE(rdma_getaddrinfo(address, port, &hints, &found) == 0);
    struct ibv_qp_init_attr attributes = {.cap = {4, 4, 1, 1, 0}, .sq_sig_all = 1};
    struct rdma_cm_id* id = NULL;
    REQUIRE(rdma_create_ep(&id, found, NULL, &attributes) == 0);
    rdma_freeaddrinfo(found);
    return id;
}

int main(int count, char** words) {
    REQUIRE(count == 4);
    is_server = strcmp(words[1], "server") == 0;
    struct rdma_cm_id* listener = is_server ? make_endpoint(words[2], words[3]) : NULL;
    if (is_server) {
        REQUIRE(rdma_listen(listener, thread_count) == 0);
        REQUIRE(puts("listening") >= 0 && fflush(stdout) == 0);
    }
    pthread_t threads[thread_count];
    for (int i = 0; i < thread_count; ++i) {
        struct rdma_cm_id* id = is_server ? NULL : make_endpoint(words[2], words[3]);
        if (is_server) REQUIRE(rdma_get_request(listener, &id) == 0);
        REQUIRE(pthread_create(&threads[i], NULL, converse, id) == 0);
    }
    for (int i = 0; i < thread_count; ++i) REQUIRE(pthread_join(threads[i], NULL) == 0);
    if (is_server) rdma_destroy_ep(listener);

    // To the program it has one thread now, so it may fork and go on in the child.
    const pid_t child = fork();
    if (child == 0) {
        rdma_destroy_ep(make_endpoint(words[2], is_server ? "0" : words[3]));
        return 0;
    }
    int status = 1;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    puts("all is correct");
    return 0;
}
