// A correct program, for tools that watch memory, whose threads meet what another has only just made.
//
// Its own waits use relaxed atomics, which order nothing for a race detector. Any order must come from the library.
#include <dirent.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : give_up(#condition))

enum { later_queue_pairs = 4 };

static atomic_int stage;

static void give_up(const char* condition) {
    perror(condition);
    _exit(1);
}

static void enter(int next) { atomic_store_explicit(&stage, next, memory_order_relaxed); }
static int has_entered(int wanted) { return atomic_load_explicit(&stage, memory_order_relaxed) >= wanted; }

static struct ibv_pd* open_everything(void) {
    DIR* view = opendir("/sys/class/infiniband");
    REQUIRE(view != NULL && closedir(view) == 0);
    struct rdma_event_channel* channel = rdma_create_event_channel();
    REQUIRE(channel != NULL);
    rdma_destroy_event_channel(channel);
    struct ibv_device** devices = ibv_get_device_list(NULL);
    REQUIRE(devices != NULL && devices[0] != NULL);
    struct ibv_context* context = ibv_open_device(devices[0]);
    ibv_free_device_list(devices);
    struct ibv_pd* pd = context != NULL ? ibv_alloc_pd(context) : NULL;
    REQUIRE(pd != NULL);
    return pd;
}

static void close_everything(struct ibv_pd* pd) {
    struct ibv_context* context = pd->context;
    REQUIRE(ibv_dealloc_pd(pd) == 0 && ibv_close_device(context) == 0);
}

static struct ibv_qp* make_queue_pair(struct ibv_pd* pd) {
    struct ibv_cq* cq = ibv_create_cq(pd->context, 8, NULL, NULL, 0);
    struct ibv_qp_init_attr attributes = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp* qp = cq != NULL ? ibv_create_qp(pd, &attributes) : NULL;
    REQUIRE(qp != NULL);
    return qp;
}

static void destroy_queue_pair(struct ibv_qp* qp) {
    struct ibv_cq* cq = qp->send_cq;
    REQUIRE(ibv_destroy_qp(qp) == 0 && ibv_destroy_cq(cq) == 0);
}

// Its polls have the NIC thread look at every queue, without waiting for any other thread.
static void* keep_polling(void* unused) {
    while (!has_entered(1)) usleep(1000);
    struct ibv_pd* pd = open_everything();
    struct ibv_qp* qp = make_queue_pair(pd);
    struct ibv_wc done;
    for (enter(2); !has_entered(3); usleep(100)) REQUIRE(ibv_poll_cq(qp->send_cq, 1, &done) == 0);
    destroy_queue_pair(qp);
    close_everything(pd);
    return unused;
}

int main(void) {
    pthread_t poller;
    REQUIRE(pthread_create(&poller, NULL, keep_polling, NULL) == 0);
    struct ibv_pd* pd = open_everything();
    for (enter(1); !has_entered(2);) usleep(1000);
    usleep(1100000);  // An idle NIC thread looks once a second.
    struct ibv_qp* later[later_queue_pairs];
    for (int i = 0; i < later_queue_pairs; ++i, usleep(20000)) later[i] = make_queue_pair(pd);
    enter(3);
    REQUIRE(pthread_join(poller, NULL) == 0);
    for (int i = 0; i < later_queue_pairs; ++i) destroy_queue_pair(later[i]);
    close_everything(pd);
    puts("all is correct");
    return 0;
}
