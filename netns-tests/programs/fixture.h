// Checks, and a queue pair that is connected to another in the same process.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define REFUSED(call, expected) (errno = 0, CHECK((call) && errno == (expected)))
#define ALL_RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define TO_INIT (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define TO_RTR (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define TO_RTS (IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)

static struct ibv_context *context;
static struct ibv_pd *pd;

struct end {
    struct ibv_qp *qp;
    struct ibv_cq *cq;
};

static void fail(int line, const char *condition) {
    fprintf(stderr, "line %d: %s (errno %d)\n", line, condition, errno);
    _exit(1);
}

static void open_device(void) {
    struct ibv_device **list = ibv_get_device_list(NULL);
    CHECK(list && list[0] && (context = ibv_open_device(list[0])) && (pd = ibv_alloc_pd(context)));
    ibv_free_device_list(list);
}

static void *map(size_t len, int protection) {
    void *start = mmap(NULL, len, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static struct ibv_mr *region(size_t len) {
    struct ibv_mr *mr = ibv_reg_mr(pd, map(len, PROT_READ | PROT_WRITE), len, ALL_RIGHTS | IBV_ACCESS_MW_BIND);
    CHECK(mr);
    return mr;
}

static struct end new_end(struct ibv_comp_channel *channel, struct ibv_srq *srq) {
    struct ibv_cq *cq = ibv_create_cq(context, 15, NULL, channel, 0);
    struct ibv_qp_init_attr_ex init = {
        .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = {4, 32, 2, 2, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1, .pd = pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND,
    };
    struct end end = {ibv_create_qp_ex(context, &init), cq};
    CHECK(end.qp);
    return end;
}

// Right for every step toward the queue pair `peer` on this host.
static struct ibv_qp_attr attributes(enum ibv_qp_state state, uint32_t peer) {
    struct ibv_qp_attr attr = {
        .qp_state = state, .port_num = 1, .qp_access_flags = ALL_RIGHTS, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer,
        .ah_attr = {.is_global = 1, .port_num = 1}, .max_rd_atomic = 1, .max_dest_rd_atomic = 1, .min_rnr_timer = 12,
        .timeout = 18, .retry_cnt = 7, .rnr_retry = 7,
    };
    CHECK(!ibv_query_gid(context, 1, 0, &attr.ah_attr.grh.dgid));
    return attr;
}

static int modify(struct end end, struct ibv_qp_attr attr, int mask) {
    return ibv_modify_qp(end.qp, &attr, mask);
}

static void start(struct end end, struct end peer) {
    CHECK(!modify(end, attributes(IBV_QPS_RESET, 0), IBV_QP_STATE) && !modify(end, attributes(IBV_QPS_INIT, 0), TO_INIT));
    CHECK(!modify(end, attributes(IBV_QPS_RTR, peer.qp->qp_num), TO_RTR) && !modify(end, attributes(IBV_QPS_RTS, 0), TO_RTS));
}

static void join(struct end a, struct end b) {
    start(a, b);
    start(b, a);
}

static struct ibv_wc next_completion(struct ibv_cq *cq) {
    struct ibv_wc wc;
    int count;
    while (!(count = ibv_poll_cq(cq, 1, &wc))) {}
    CHECK(count == 1);
    return wc;
}

static void post(struct end end, enum ibv_wr_opcode opcode, int flags, struct ibv_mr *local, struct ibv_mr *remote, uint32_t len) {
    struct ibv_sge sge = {(uintptr_t)local->addr, len, local->lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = flags};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr.wr.atomic.remote_addr = (uintptr_t)remote->addr, wr.wr.atomic.rkey = remote->rkey;
    } else {
        wr.wr.rdma.remote_addr = (uintptr_t)remote->addr, wr.wr.rdma.rkey = remote->rkey;
    }
    CHECK(!ibv_post_send(end.qp, &wr, &bad));
}

static enum ibv_wc_status perform(struct end end, enum ibv_wr_opcode opcode, struct ibv_mr *local, struct ibv_mr *remote, uint32_t len) {
    post(end, opcode, 0, local, remote, len);
    return next_completion(end.cq).status;
}

static void receive(struct end end, struct ibv_mr *mr) {
    struct ibv_sge sge = {(uintptr_t)mr->addr, mr->length, mr->lkey};
    struct ibv_recv_wr *bad, wr = {.sg_list = &sge, .num_sge = 1};
    CHECK(!(end.qp->srq ? ibv_post_srq_recv(end.qp->srq, &wr, &bad) : ibv_post_recv(end.qp, &wr, &bad)));
}

static int is_readable(int fd) {
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0);
}

static struct sockaddr *address(const char *ip, int port) {
    static struct sockaddr_in v4;
    static struct sockaddr_in6 v6;
    v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
    v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(port)};
    if (inet_pton(AF_INET, ip, &v4.sin_addr)) return (struct sockaddr *)&v4;
    CHECK(inet_pton(AF_INET6, ip, &v6.sin6_addr));
    return (struct sockaddr *)&v6;
}
