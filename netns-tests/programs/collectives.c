// Open MPI's all-reduce, all-to-all and one-sided calls.
//
// Usage: collectives check MAX_BYTES        verifies each, from 8 bytes up
//        collectives time allreduce|alltoall BYTES COUNT     prints the median time of one, in us
//        collectives forever                prints each rank's process ID, and never ends

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, ranks;

// Differs for every rank, size and place.
static uint64_t word(int of, size_t count, size_t at) {
    return ((uint64_t)of << 56 ^ count << 28 ^ at) * 0x9E3779B97F4A7C15u;
}

static void expect(uint64_t found, uint64_t right, const char *what, size_t count, size_t at) {
    if (found == right) return;
    fprintf(stderr, "rank %d: word %zu of %zu is wrong after %s\n", rank, at, count, what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void check_collectives(uint64_t *out, uint64_t *in, size_t count) {
    MPI_Allreduce(out, in, count, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    for (size_t at = 0; at < count; at++) {
        uint64_t sum = 0;
        for (int of = 0; of < ranks; of++) sum += word(of, count, at);
        expect(in[at], sum, "all-reduce", count, at);
    }
    size_t each = (count + ranks - 1) / ranks;
    MPI_Alltoall(out, each, MPI_UINT64_T, in, each, MPI_UINT64_T, MPI_COMM_WORLD);
    for (size_t at = 0; at < each * ranks; at++)
        expect(in[at], word(at / each, count, rank * each + at % each), "all-to-all", count, at);
}

static void check_one_sided(uint64_t *out, uint64_t *in, size_t count, MPI_Win window, uint64_t *exposed) {
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    MPI_Win_fence(0, window);
    MPI_Put(out, count, MPI_UINT64_T, next, 1, count, MPI_UINT64_T, window);
    MPI_Win_fence(0, window);
    for (size_t at = 0; at < count; at++) expect(exposed[1 + at], word(previous, count, at), "put", count, at);
    MPI_Get(in, count, MPI_UINT64_T, previous, 1, count, MPI_UINT64_T, window);
    MPI_Win_fence(0, window);
    for (size_t at = 0; at < count; at++)
        expect(in[at], word((previous + ranks - 1) % ranks, count, at), "get", count, at);

    uint64_t one = 1, ticket, sum, before = exposed[0];
    MPI_Win_fence(0, window);
    MPI_Fetch_and_op(&one, &ticket, MPI_UINT64_T, 0, 0, MPI_SUM, window);
    MPI_Win_fence(0, window);
    MPI_Allreduce(&ticket, &sum, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) expect(sum, before * ranks + ranks * (ranks - 1) / 2, "fetch-and-add", count, 0);
}

static void check(size_t max_count) {
    uint64_t *out = calloc(max_count + ranks, 8), *in = calloc(max_count + ranks, 8), *exposed = calloc(max_count + 1, 8);
    MPI_Win window;
    MPI_Win_create(exposed, 8 * (max_count + 1), 8, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (size_t count = 1;; count = 8 * count < max_count ? 8 * count : max_count) {
        for (size_t at = 0; at < count + ranks; at++) out[at] = word(rank, count, at);
        check_collectives(out, in, count);
        check_one_sided(out, in, count, window, exposed);
        if (rank == 0) printf("%zu bytes are right\n", 8 * count);
        if (count == max_count) break;
    }
    MPI_Win_free(&window);
}

static int by_value(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static double time_one(int is_allreduce, uint64_t *out, uint64_t *in, size_t count) {
    double start = MPI_Wtime();
    if (is_allreduce) MPI_Allreduce(out, in, count, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    else MPI_Alltoall(out, count / ranks, MPI_UINT64_T, in, count / ranks, MPI_UINT64_T, MPI_COMM_WORLD);
    return MPI_Wtime() - start;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    setlinebuf(stdout);
    if (argc == 3 && !strcmp(argv[1], "check")) {
        check(atol(argv[2]) / 8);
    } else if (argc == 5 && !strcmp(argv[1], "time")) {
        size_t count = atol(argv[3]) / 8, rounds = atol(argv[4]);
        uint64_t *out = memset(malloc(8 * count), 1, 8 * count), *in = memset(malloc(8 * count), 1, 8 * count);
        double *times = malloc(rounds * sizeof *times);
        for (size_t round = 0; round < rounds; round++) times[round] = time_one(!strcmp(argv[2], "allreduce"), out, in, count);
        qsort(times, rounds, sizeof *times, by_value);
        if (rank == 0) printf("%.2f\n", 1e6 * times[rounds / 2]);
    } else {
        static uint64_t out[8192], in[8192];
        time_one(1, out, in, 8192);
        printf("rank %d is process %d\n", rank, getpid());
        for (;;) time_one(1, out, in, 8192);
    }
    return MPI_Finalize();
}
