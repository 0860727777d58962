// A verbs peer for what the ping-pong programs lack: WRITE, READ, immediates, atomics and NAKs.
//
// usage: one_sided HOST_IP PORT GID_INDEX trespass|endure
//
// Each end's memory is a counter and three areas. Each end fills its source area, and then, at the
// same time as the other: WRITEs it to the other's target area with an immediate, READs that back
// into its own copy area, adds 5 to the other's counter, swaps the 5 for 77, and SENDs "done".
// Last, either this program WRITEs with a wrong key, or it waits for the host to do so.
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : (printf("failed at line %d (%m): %s\n", __LINE__, #condition), exit(1)))

enum { AREA = 300001, IMMEDIATE = 0x01020304, FIRST_PSN = 0xFFFF80, READS = 4 };

static struct memory {
    uint64_t counter, old;
    unsigned char source[AREA], target[AREA], copy[AREA];
} memory;

static struct ibv_qp *qp;
static struct ibv_cq *sends;
static struct ibv_mr *region;

static struct ibv_wc next_completion(struct ibv_cq *cq) {
    struct ibv_wc done;
    while (!ibv_poll_cq(cq, 1, &done)) {}
    return done;
}

static enum ibv_wc_status perform(struct ibv_send_wr request, void *local, uint32_t length) {
    struct ibv_sge segment = {(uintptr_t)local, length, region->lkey};
    struct ibv_send_wr *refused;
    request.sg_list = &segment;
    request.num_sge = length > 0;
    request.send_flags = IBV_SEND_SIGNALED;
    CHECK(!ibv_post_send(qp, &request, &refused));
    return next_completion(sends).status;
}

static void connect_to(union ibv_gid gid, int gid_index, uint32_t qpn, uint32_t psn) {
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = qpn, .rq_psn = psn,
        .max_dest_rd_atomic = READS, .min_rnr_timer = 12,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.dgid = gid, .sgid_index = gid_index, .hop_limit = 64}},
        .sq_psn = FIRST_PSN, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7, .max_rd_atomic = READS};
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                        IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

int main(int argc, char **argv) {
    CHECK(argc == 5);
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    struct ibv_context *device = ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct ibv_pd *domain = ibv_alloc_pd(device);
    struct ibv_cq *receives = ibv_create_cq(device, 8, NULL, NULL, 0);
    sends = ibv_create_cq(device, 8, NULL, NULL, 0);
    CHECK(region = ibv_reg_mr(domain, &memory, sizeof memory, access));
    struct ibv_qp_init_attr shape = {.send_cq = sends, .recv_cq = receives, .cap = {8, 8, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    CHECK(qp = ibv_create_qp(domain, &shape));
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = access};
    CHECK(!ibv_modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    struct ibv_recv_wr empty = {0}, *refused;
    CHECK(!ibv_post_recv(qp, &empty, &refused) && !ibv_post_recv(qp, &empty, &refused));
    for (int i = 0; i < AREA; i++) memory.source[i] = i % 251;

    struct sockaddr_in host = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[2]))};
    int tcp = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(inet_pton(AF_INET, argv[1], &host.sin_addr) && !connect(tcp, (void *)&host, sizeof host));
    FILE *from_host = fdopen(tcp, "r");
    char ip[64];
    union ibv_gid gid;
    uint32_t qpn, psn, key;
    uint64_t base;
    CHECK(fscanf(from_host, "%63s %u %u %" SCNu64 " %u", ip, &qpn, &psn, &base, &key) == 5);
    CHECK(inet_pton(AF_INET6, ip, &gid));
    connect_to(gid, atoi(argv[3]), qpn, psn);
    dprintf(tcp, "%u %u %" PRIuPTR " %u\n", qp->qp_num, FIRST_PSN, (uintptr_t)&memory, region->rkey);
    CHECK(fscanf(from_host, "%63s", ip) == 1); // The host is connected too.

    struct ibv_send_wr request = {.opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .imm_data = htonl(IMMEDIATE),
                                  .wr.rdma = {base + offsetof(struct memory, target), key}};
    CHECK(perform(request, memory.source, AREA) == IBV_WC_SUCCESS);
    request.opcode = IBV_WR_RDMA_READ;
    CHECK(perform(request, memory.copy, AREA) == IBV_WC_SUCCESS && !memcmp(memory.copy, memory.source, AREA));
    struct ibv_send_wr atomic = {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .wr.atomic = {base, 5, 77, key}};
    CHECK(perform(atomic, &memory.old, 8) == IBV_WC_SUCCESS && memory.old == 0);
    atomic.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
    CHECK(perform(atomic, &memory.old, 8) == IBV_WC_SUCCESS && memory.old == 5);
    CHECK(perform((struct ibv_send_wr){.opcode = IBV_WR_SEND}, NULL, 0) == IBV_WC_SUCCESS);

    struct ibv_wc done = next_completion(receives);
    CHECK(done.status == IBV_WC_SUCCESS && done.opcode == IBV_WC_RECV_RDMA_WITH_IMM);
    CHECK(done.imm_data == htonl(IMMEDIATE) && done.byte_len == AREA);
    CHECK(next_completion(receives).status == IBV_WC_SUCCESS && memory.counter == 77);
    for (int i = 0; i < AREA; i++) CHECK(memory.target[i] == i % 241);

    dprintf(tcp, "checked\n");
    CHECK(fscanf(from_host, "%63s", ip) == 1); // The host's work is over, and the network is sound.
    if (!strcmp(argv[4], "trespass")) {
        request.opcode = IBV_WR_RDMA_WRITE;
        request.wr.rdma.rkey = ~key;
        CHECK(perform(request, memory.source, 64) == IBV_WC_REM_ACCESS_ERR);
    }
    return 0;
}
