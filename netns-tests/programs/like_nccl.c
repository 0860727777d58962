// Uses the device as NCCL's verbs transport does, with host memory and no link to libibverbs.
//
// Usage: like_nccl            receives, and prints what it found
//        like_nccl RECEIVER   sends
//
// The receiver offers each buffer by a WRITE to the sender's FIFO. The sender spreads the data over
// several queue pairs as WRITEs with an immediate. The receiver then flushes with a READ from itself.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s (errno %d)\n", __LINE__, #condition, errno), _exit(1)))
#define CALL(name, ...) ((typeof(&(name)))symbol(#name, "IBVERBS_1.1"))(__VA_ARGS__)

enum { QPS = 4, SLOTS = 8, MESSAGES = 200, MAX_LEN = 300000, PORT = 18600 };

struct offer {
    uint64_t address;
    uint32_t key, len;
    volatile uint64_t turn;
};

struct card {
    union ibv_gid gid;
    uint32_t qpns[QPS], fifo_key;
    uint64_t fifo;
};

static void *library;
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qps[QPS];
static struct ibv_port_attr port;
static int gid_index;
static struct card ours, theirs;
static struct offer fifo[SLOTS];
static unsigned char buffers[SLOTS][MAX_LEN];

static void *symbol(const char *name, const char *version) {
    void *found = dlvsym(library, name, version);
    if (!found) fprintf(stderr, "%s@%s is missing\n", name, version), _exit(1);
    return found;
}

static void load(void) {
    CHECK(library = dlopen("libibverbs.so", RTLD_NOW));
    char required[] = "get_device_list free_device_list get_device_name open_device close_device get_async_event ack_async_event "
                      "query_device query_port query_gid query_qp alloc_pd dealloc_pd reg_mr dereg_mr create_cq destroy_cq "
                      "create_qp modify_qp destroy_qp fork_init event_type_str";
    for (char *name = strtok(required, " "), full[64]; name; name = strtok(NULL, " "))
        sprintf(full, "ibv_%s", name), symbol(full, "IBVERBS_1.1");
}

static void *watch_events(void *unused) {
    struct ibv_async_event event;
    CHECK(CALL(ibv_get_async_event, context, &event) || event.event_type == IBV_EVENT_COMM_EST);
    return unused;
}

static int is_roce_v2(const char *device, int index) {
    char path[256], type[16] = "";
    sprintf(path, "/sys/class/infiniband/%s/ports/1/gid_attrs/types/%d", device, index);
    FILE *file = fopen(path, "r");
    return file && fgets(type, sizeof type, file) && !fclose(file) && !strncmp(type, "RoCE v2", 7);
}

static void open_device(void) {
    int count;
    CHECK(!CALL(ibv_fork_init));
    struct ibv_device **list = CALL(ibv_get_device_list, &count);
    CHECK(count > 0 && (context = CALL(ibv_open_device, list[0])));
    struct ibv_device_attr limits;
    CHECK(!CALL(ibv_query_device, context, &limits) && limits.phys_port_cnt == 1);
    CHECK(!CALL(ibv_query_port, context, 1, (void *)&port) && port.state == IBV_PORT_ACTIVE);
    CHECK(port.link_layer == IBV_LINK_LAYER_ETHERNET && port.active_speed && port.active_width);
    char path[256];
    sprintf(path, "/sys/class/infiniband/%s/device", list[0]->name);
    CHECK(realpath(path, NULL));
    for (;; gid_index++) {
        CHECK(gid_index < port.gid_tbl_len && !CALL(ibv_query_gid, context, 1, gid_index, &ours.gid));
        if (IN6_IS_ADDR_V4MAPPED((struct in6_addr *)ours.gid.raw) && is_roce_v2(list[0]->name, gid_index)) break;
    }
    CHECK(!pthread_create(&(pthread_t){0}, NULL, watch_events, NULL));
    CHECK((pd = CALL(ibv_alloc_pd, context)) && (cq = CALL(ibv_create_cq, context, 2 * 256 * QPS, NULL, NULL, 0)));

    // It learns from this error that GPU memory cannot be shared by dma-buf.
    typeof(&ibv_reg_dmabuf_mr) reg_dmabuf = symbol("ibv_reg_dmabuf_mr", "IBVERBS_1.12");
    CHECK(!reg_dmabuf(pd, 0, 0, 0, -1, 0) && errno == EOPNOTSUPP);
}

static struct ibv_mr *enlist(void *start, size_t len) {
    typeof(&ibv_reg_mr_iova2) reg = symbol("ibv_reg_mr_iova2", "IBVERBS_1.8");
    int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING;
    struct ibv_mr *mr = reg(pd, start, len, (uintptr_t)start, rights);
    CHECK(mr);
    return mr;
}

static struct ibv_qp *new_qp(void) {
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {512, 256, 1, 1, sizeof(struct offer)}};
    struct ibv_qp *qp = CALL(ibv_create_qp, pd, &init);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ};
    CHECK(qp && !CALL(ibv_modify_qp, qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    typeof(&ibv_query_ece) query_ece = symbol("ibv_query_ece", "IBVERBS_1.10");
    CHECK(query_ece(qp, &(struct ibv_ece){0}) == EOPNOTSUPP);
    return qp;
}

static void start(struct ibv_qp *qp, union ibv_gid gid, uint32_t qpn) {
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTR, .path_mtu = port.active_mtu, .dest_qp_num = qpn, .max_dest_rd_atomic = 1, .min_rnr_timer = 12,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.dgid = gid, .sgid_index = gid_index, .hop_limit = 255}},
        .timeout = 20, .retry_cnt = 7, .rnr_retry = 7, .max_rd_atomic = 1,
    };
    CHECK(!CALL(ibv_modify_qp, qp, &attr,
                IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!CALL(ibv_modify_qp, qp, &attr,
                IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static int meet(const char *receiver) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT), .sin_addr = {receiver ? inet_addr(receiver) : 0}};
    int stream = socket(AF_INET, SOCK_STREAM, 0);
    if (receiver) CHECK(!connect(stream, (void *)&address, sizeof address));
    else CHECK(!bind(stream, (void *)&address, sizeof address) && !listen(stream, 1) && (stream = accept(stream, NULL, NULL)) >= 0);
    return stream;
}

static void swap_cards(int stream) {
    CHECK(write(stream, &ours, sizeof ours) == sizeof ours && recv(stream, &theirs, sizeof theirs, MSG_WAITALL) == sizeof theirs);
}

static void post(struct ibv_qp *qp, struct ibv_send_wr wr, struct ibv_sge sge, uint64_t address, uint32_t key) {
    struct ibv_send_wr *bad;
    wr.sg_list = &sge, wr.num_sge = sge.length > 0, wr.wr.rdma.remote_addr = address, wr.wr.rdma.rkey = key;
    CHECK(!ibv_post_send(qp, &wr, &bad));
}

// Returns once message `nth` has had `count` completions, each with the immediate `len` if any.
static void await(unsigned nth, unsigned count, uint32_t len) {
    static unsigned counts[MESSAGES + 1], immediates[MESSAGES + 1];
    for (struct ibv_wc wc; counts[nth] < count;) {
        int found = ibv_poll_cq(cq, 1, &wc);
        CHECK(found == 0 || (found == 1 && wc.status == IBV_WC_SUCCESS));
        if (found) counts[wc.wr_id]++;
        if (found && wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM) immediates[wc.wr_id] = wc.imm_data;
    }
    CHECK(immediates[nth] == len);
}

static uint32_t len_of(unsigned nth) {
    return nth % 3 ? nth * 7919 % MAX_LEN : nth;
}

static unsigned char byte(unsigned nth, unsigned at) {
    return (nth * 31 + at) * 2654435761u >> 24;
}

static void send_all(struct ibv_mr *mr) {
    for (unsigned nth = 0; nth < MESSAGES; nth++) {
        if (nth >= SLOTS) await(nth - SLOTS, QPS, 0);
        struct offer *offer = &fifo[nth % SLOTS];
        while (offer->turn != nth + 1) {}
        __sync_synchronize();
        uint32_t len = len_of(nth), share = (len + QPS * 128 - 1) / (QPS * 128) * 128, sent = 0, key = offer->key;
        uint64_t address = offer->address;
        for (unsigned at = 0; at < len; at++) buffers[nth % SLOTS][at] = byte(nth, at);
        for (int qp = 0; qp < QPS; qp++) {
            struct ibv_sge part = {(uintptr_t)buffers[nth % SLOTS] + sent, len - sent < share ? len - sent : share, mr->lkey};
            struct ibv_send_wr wr = {.wr_id = nth, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .send_flags = IBV_SEND_SIGNALED, .imm_data = len};
            post(qps[qp], wr, part, address + sent, key);
            sent += part.length;
        }
    }
    for (unsigned nth = MESSAGES - SLOTS; nth < MESSAGES; nth++) await(nth, QPS, 0);
}

static void make_offer(unsigned nth, struct ibv_mr *mr) {
    struct ibv_recv_wr *bad, empty = {.wr_id = nth};
    for (int qp = 0; qp < QPS; qp++) CHECK(!ibv_post_recv(qps[qp], &empty, &bad));
    struct offer offer = {(uintptr_t)buffers[nth % SLOTS], mr->rkey, MAX_LEN, nth + 1};
    struct ibv_send_wr wr = {.wr_id = MESSAGES, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_INLINE | (nth % SLOTS ? 0 : IBV_SEND_SIGNALED)};
    post(qps[nth % QPS], wr, (struct ibv_sge){(uintptr_t)&offer, sizeof offer, 0}, theirs.fifo + nth % SLOTS * sizeof offer, theirs.fifo_key);
}

static void receive_all(struct ibv_mr *mr) {
    static unsigned char flushed;
    struct ibv_sge flush = {(uintptr_t)&flushed, 1, enlist(&flushed, 1)->lkey};
    struct ibv_qp *itself = new_qp();
    start(itself, ours.gid, itself->qp_num);
    size_t total = 0;
    for (unsigned nth = 0; nth < SLOTS; nth++) make_offer(nth, mr);
    for (unsigned nth = 0; nth < MESSAGES; total += len_of(nth++)) {
        unsigned char *buffer = buffers[nth % SLOTS];
        await(nth, QPS, len_of(nth));
        struct ibv_send_wr read = {.wr_id = nth, .opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED};
        post(itself, read, flush, (uintptr_t)buffer, mr->rkey);
        await(nth, QPS + 1, len_of(nth));
        CHECK(flushed == buffer[0]);
        for (unsigned at = 0; at < len_of(nth); at++) CHECK(buffer[at] == byte(nth, at));
        if (nth + SLOTS < MESSAGES) make_offer(nth + SLOTS, mr);
    }
    printf("%d messages with %zu bytes are right\n", MESSAGES, total);
}

int main(int argc, char **argv) {
    load();
    open_device();
    for (int qp = 0; qp < QPS; qp++) ours.qpns[qp] = (qps[qp] = new_qp())->qp_num;
    ours.fifo = (uintptr_t)fifo, ours.fifo_key = enlist(fifo, sizeof fifo)->rkey;
    int stream = meet(argv[1]);
    swap_cards(stream);
    for (int qp = 0; qp < QPS; qp++) start(qps[qp], theirs.gid, theirs.qpns[qp]);
    swap_cards(stream);
    (argc > 1 ? send_all : receive_all)(enlist(buffers, sizeof buffers));
    swap_cards(stream);
}
