// An MPI job that checks every value it receives. Rank 0 prints a line for each stage that all ranks passed.
// With the argument "forever" it repeats the stages, so that a fault finds it at work.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// From one word up to sizes that take the rendezvous protocols.
static const int counts[] = {1, 500, 65536};
enum { count_kinds = sizeof counts / sizeof counts[0], largest_count = 65536 };

static int rank;
static int ranks;

static long value(int from, int to, int index) { return ((long)from * ranks + to) * largest_count + index + 1; }

static void fill(long* words, int count, int from, int to) {
    for (int i = 0; i < count; ++i) words[i] = value(from, to, i);
}

static void expect(long found, long wanted, const char* what) {
    if (found == wanted) return;
    fprintf(stderr, "rank %d: %s gave %ld, not %ld\n", rank, what, found, wanted);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);  // MPICH returns while its launcher ends the job.
}

static void expect_filled(const long* words, int count, int from, int to, const char* what) {
    for (int i = 0; i < count; ++i) expect(words[i], value(from, to, i), what);
}

static void point_to_point(long* out, long* in, int count) {
    for (int distance = 1; distance < ranks; ++distance) {
        const int to = (rank + distance) % ranks;
        const int from = (rank + ranks - distance) % ranks;
        fill(out, count, rank, to);
        MPI_Sendrecv(out, count, MPI_LONG, to, 0, in, count, MPI_LONG, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        expect_filled(in, count, from, rank, "MPI_Sendrecv");
    }
}

static void allreduce(long* out, long* in, int count) {
    fill(out, count, rank, 0);
    MPI_Allreduce(out, in, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; ++i) {
        long sum = 0;
        for (int from = 0; from < ranks; ++from) sum += value(from, 0, i);
        expect(in[i], sum, "MPI_Allreduce");
    }
}

static void alltoall(long* out, long* in, int count) {
    for (int to = 0; to < ranks; ++to) fill(out + (long)to * count, count, rank, to);
    MPI_Alltoall(out, count, MPI_LONG, in, count, MPI_LONG, MPI_COMM_WORLD);
    for (int from = 0; from < ranks; ++from) expect_filled(in + (long)from * count, count, from, rank, "MPI_Alltoall");
}

// Each rank writes to its successor and reads that back. Then all add to one word of rank 0.
static void one_sided(long* out, long* in, int count) {
    const int next = (rank + 1) % ranks;
    long* exposed = calloc((size_t)count + 1, sizeof(long));
    MPI_Win window;
    MPI_Win_create(exposed, (MPI_Aint)((count + 1) * sizeof(long)), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD,
                   &window);

    fill(out, count, rank, next);
    MPI_Win_fence(0, window);
    MPI_Put(out, count, MPI_LONG, next, 0, count, MPI_LONG, window);
    MPI_Win_fence(0, window);
    expect_filled(exposed, count, (rank + ranks - 1) % ranks, rank, "MPI_Put");
    MPI_Get(in, count, MPI_LONG, next, 0, count, MPI_LONG, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    expect_filled(in, count, rank, next, "MPI_Get");

    const long one = 1;
    long ticket = -1;
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, count, MPI_SUM, window);
    MPI_Win_unlock(0, window);
    MPI_Allgather(&ticket, 1, MPI_LONG, in, 1, MPI_LONG, MPI_COMM_WORLD);
    long holders = 0;
    for (int from = 0; from < ranks; ++from) holders += in[from] == rank;
    expect(holders, 1, "counting one ticket of MPI_Fetch_and_op");

    MPI_Win_free(&window);
    free(exposed);
}

static void run_stage(const char* name, void (*stage)(long*, long*, int)) {
    for (int kind = 0; kind < count_kinds; ++kind) {
        long* out = calloc((size_t)ranks * counts[kind], sizeof(long));
        long* in = calloc((size_t)ranks * counts[kind], sizeof(long));
        stage(out, in, counts[kind]);
        free(out);
        free(in);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("%s: correct on %d ranks\n", name, ranks);
    fflush(stdout);
}

static void print_hosts(void) {
    char name[MPI_MAX_PROCESSOR_NAME] = "";
    int length = 0;
    MPI_Get_processor_name(name, &length);
    char* names = calloc((size_t)ranks, sizeof name);
    MPI_Gather(name, sizeof name, MPI_CHAR, names, sizeof name, MPI_CHAR, 0, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("hosts:");
        for (int from = 0; from < ranks; ++from) printf(" %s", names + from * sizeof name);
        printf("\n");
    }
    free(names);
}

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    print_hosts();
    do {
        run_stage("point-to-point", point_to_point);
        run_stage("allreduce", allreduce);
        run_stage("alltoall", alltoall);
        run_stage("one-sided", one_sided);
    } while (argc > 1 && strcmp(argv[1], "forever") == 0);
    return MPI_Finalize();
}
