// Scenes that no packaged program plays. Each exits with 0 if the libraries behave as their man pages say.
#include "fixture.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/wait.h>

static void mistakes(void) {
    struct end a = new_end(NULL, NULL), b = new_end(NULL, NULL);
    struct ibv_qp_init_attr init = {.send_cq = a.cq, .recv_cq = a.cq, .cap = {65537, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    REFUSED(!ibv_create_qp(pd, &init), EINVAL);
    init.cap = (struct ibv_qp_cap){1, 1, 1, 1, 1025};
    REFUSED(!ibv_create_qp(pd, &init), EINVAL);
    init.qp_type = IBV_QPT_RAW_PACKET;
    REFUSED(!ibv_create_qp(pd, &init), EOPNOTSUPP);
    CHECK(ibv_attach_mcast(a.qp, &(union ibv_gid){0}, 0) == EOPNOTSUPP);
    REFUSED(!ibv_import_device(0), EOPNOTSUPP);

    struct ibv_qp_attr attr;
#define WRONG(state, change, mask, expected) \
    (attr = attributes(state, b.qp->qp_num), attr.change, CHECK(ibv_modify_qp(a.qp, &attr, mask) == expected))
    WRONG(IBV_QPS_RTS, sq_psn = 0, TO_RTS, EINVAL);
    WRONG(IBV_QPS_INIT, qkey = 0, TO_INIT & ~IBV_QP_ACCESS_FLAGS, EINVAL);
    WRONG(IBV_QPS_INIT, qkey = 0, TO_INIT | IBV_QP_QKEY, EINVAL);
    WRONG(IBV_QPS_INIT, port_num = 2, TO_INIT, EINVAL);
    WRONG(IBV_QPS_INIT, port_num = 1, TO_INIT, 0);
    WRONG(IBV_QPS_RTR, path_mtu = IBV_MTU_4096, TO_RTR, EINVAL);
    WRONG(IBV_QPS_RTR, max_dest_rd_atomic = 129, TO_RTR, EINVAL);
    WRONG(IBV_QPS_RTR, ah_attr.grh.sgid_index = 9, TO_RTR, EINVAL);
    WRONG(IBV_QPS_RTR, ah_attr.is_global = 0, TO_RTR, EINVAL);
    WRONG(IBV_QPS_RTR, rq_psn = !inet_pton(AF_INET6, "::ffff:203.0.113.1", &attr.ah_attr.grh.dgid), TO_RTR, ENETUNREACH);
    WRONG(IBV_QPS_RTR, rq_psn = 0, TO_RTR | IBV_QP_ALT_PATH, EOPNOTSUPP);
    CHECK(!ibv_query_qp(a.qp, &attr, IBV_QP_STATE, &init) && attr.qp_state == IBV_QPS_INIT && attr.dest_qp_num == 0);
    WRONG(IBV_QPS_RTR, rq_psn = 0, TO_RTR, 0);
    WRONG(IBV_QPS_RTS, retry_cnt = 8, TO_RTS, EINVAL);
    join(a, b);

    struct ibv_mr *mr = region(4096);
    struct ibv_sge sge = {(uintptr_t)mr->addr, 65, mr->lkey}, list[] = {sge, sge, sge};
    struct ibv_send_wr *bad, second = {.sg_list = list, .num_sge = 3, .opcode = IBV_WR_RDMA_WRITE};
    struct ibv_send_wr first = {.wr_id = 7, .next = &second, .opcode = IBV_WR_RDMA_WRITE};
    CHECK(ibv_post_send(a.qp, &first, &bad) == EINVAL && bad == &second && next_completion(a.cq).wr_id == 7);
    second.num_sge = 1, second.send_flags = IBV_SEND_INLINE;
    CHECK(ibv_post_send(a.qp, &second, &bad) == EINVAL);

    struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
    struct ibv_mw_bind bind = {.bind_info = {mr, (uintptr_t)mr->addr, 8, IBV_ACCESS_REMOTE_READ}};
    CHECK(!ibv_bind_mw(a.qp, mw, &bind) && next_completion(a.cq).opcode == IBV_WC_BIND_MW);
    CHECK(ibv_dereg_mr(mr) == EBUSY && ibv_dealloc_pd(pd) == EBUSY && ibv_destroy_cq(a.cq) == EBUSY);

    // The peer has no receive posted, so these stay in the queue.
    struct ibv_send_wr send = {.opcode = IBV_WR_SEND};
    for (int n = 0; n < 4; n++) CHECK(!ibv_post_send(a.qp, &send, &bad));
    CHECK(ibv_post_send(a.qp, &send, &bad) == ENOMEM && bad == &send);
    CHECK(!ibv_dealloc_mw(mw) && !ibv_dereg_mr(mr) && !ibv_destroy_qp(a.qp) && !ibv_destroy_qp(b.qp));
    CHECK(!ibv_destroy_cq(a.cq) && !ibv_destroy_cq(b.cq) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
    // As NCCL finds its functions.
    CHECK(dlvsym(dlopen("libibverbs.so", RTLD_NOW), "ibv_open_device", "IBVERBS_1.1") == ibv_open_device);
    CHECK(dlvsym(dlopen("librdmacm.so.1", RTLD_NOW), "rdma_establish", "RDMACM_1.2") == rdma_establish);
}

static void memory(void) {
    char *holed = map(3 << 12, PROT_READ | PROT_WRITE);
    void *read_only = map(4096, PROT_READ), *like_gpu = map(4096, PROT_NONE);
    CHECK(!munmap(holed + 4096, 4096));
    REFUSED(!ibv_reg_mr(pd, holed, 3 << 12, 0), EFAULT);
    REFUSED(!ibv_reg_mr(pd, NULL, 4096, 0), EFAULT);
    REFUSED(!ibv_reg_mr(pd, like_gpu, 4096, 0), EFAULT);
    REFUSED(!ibv_reg_mr(pd, read_only, 4096, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    REFUSED(!ibv_reg_mr(pd, holed, SIZE_MAX, 0), EINVAL);
    CHECK(ibv_reg_mr(pd, read_only, 4096, IBV_ACCESS_REMOTE_READ));

    struct end a = new_end(NULL, NULL), b = new_end(NULL, NULL);
    // One has lost its second half, and one is of a file that has shrunk.
    int file = memfd_create("shrinking", 0);
    CHECK(!ftruncate(file, 8192));
    struct ibv_mr *good = region(8192), *half = region(8192), *gone = region(8192);
    struct ibv_mr *shrunk = ibv_reg_mr(pd, mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), 8192, ALL_RIGHTS);
    CHECK(shrunk && !ftruncate(file, 0) && !munmap((char *)half->addr + 4096, 4096) && !munmap(gone->addr, 8192));
    struct { enum ibv_wr_opcode opcode; struct ibv_mr *local, *remote; uint32_t len; enum ibv_wc_status status; } cases[] = {
        {IBV_WR_RDMA_WRITE, good, gone, 1, IBV_WC_REM_OP_ERR},
        {IBV_WR_RDMA_WRITE, good, half, 8192, IBV_WC_REM_OP_ERR},
        {IBV_WR_RDMA_WRITE, good, shrunk, 8192, IBV_WC_REM_OP_ERR},
        {IBV_WR_RDMA_READ, good, half, 8192, IBV_WC_REM_OP_ERR},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, good, gone, 8, IBV_WC_REM_OP_ERR},
        {IBV_WR_RDMA_WRITE, gone, good, 8192, IBV_WC_LOC_PROT_ERR},
        {IBV_WR_RDMA_READ, gone, good, 8192, IBV_WC_LOC_PROT_ERR},
        {IBV_WR_RDMA_WRITE, good, half, 4096, IBV_WC_SUCCESS},
    };
    for (size_t n = 0; n < sizeof cases / sizeof *cases; n++) {
        // New queue pairs, so that no packet of the case before counts.
        struct end next_a = new_end(NULL, NULL), next_b = new_end(NULL, NULL);
        CHECK(!ibv_destroy_qp(a.qp) && !ibv_destroy_qp(b.qp));
        join(a = next_a, b = next_b);
        CHECK(perform(a, cases[n].opcode, cases[n].local, cases[n].remote, cases[n].len) == cases[n].status);
    }
}

static void gibibyte(void) {
    struct end a = new_end(NULL, NULL), b = new_end(NULL, NULL);
    struct ibv_mr *small = region(4096), *large = region(1 << 30), last = *large;
    last.addr = (char *)large->addr + (1 << 30) - 4096;
    memset(small->addr, 7, 4096);
    join(a, b);
    CHECK(perform(a, IBV_WR_RDMA_WRITE, small, &last, 4096) == IBV_WC_SUCCESS && !memcmp(last.addr, small->addr, 4096));
}

static sigjmp_buf recovery;
static struct sigaction before_second;
static volatile int handled;

static void first_handler(int signal) {
    handled = handled * 10 + 1;
    siglongjmp(recovery, signal);
}

static void second_handler(int signal, siginfo_t *info, void *interrupted) {
    handled = handled * 10 + 2;
    before_second.sa_sigaction(signal, info, interrupted);
}

static void handlers(void) {
    volatile char *forbidden = map(4096, PROT_NONE);
    int status;
    if (!fork()) {
        open_device();
        region(1);
        _exit(*forbidden);
    }
    CHECK(wait(&status) > 0 && WTERMSIG(status) == SIGSEGV);

    signal(SIGSEGV, first_handler);
    region(1);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = second_handler, .sa_flags = SA_SIGINFO}, &before_second);
    region(1);
    for (volatile int n = 0; n < 2; n++) {
        if (!sigsetjmp(recovery, 1)) *forbidden = 1;
    }
    CHECK(handled == 2121);
}

static void expect_async(enum ibv_event_type type, void *object) {
    struct ibv_async_event event;
    CHECK(!ibv_get_async_event(context, &event) && event.event_type == type && event.element.qp == object);
    ibv_ack_async_event(&event);
}

static void events(void) {
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {32, 1, 0}});
    struct end a = new_end(NULL, NULL), b = new_end(channel, srq);
    struct ibv_mr *mr = region(8), stranger = *mr;
    struct ibv_cq *cq;
    void *tag;
    join(a, b);
    for (int n = 0; n < 5; n++) receive(b, mr);
    CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT) && ibv_destroy_comp_channel(channel) == EBUSY);

    CHECK(!fcntl(channel->fd, F_SETFL, O_NONBLOCK) && !ibv_req_notify_cq(b.cq, 1));
    CHECK(perform(a, IBV_WR_SEND, mr, mr, 8) == IBV_WC_SUCCESS && !is_readable(channel->fd));
    REFUSED(ibv_get_cq_event(channel, &cq, &tag) == -1, EAGAIN);
    for (int n = 0; n < 2; n++) {
        post(a, IBV_WR_SEND, IBV_SEND_SOLICITED, mr, mr, 8);
        CHECK(next_completion(a.cq).status == IBV_WC_SUCCESS && is_readable(channel->fd));
    }
    CHECK(!ibv_get_cq_event(channel, &cq, &tag) && cq == b.cq && !is_readable(channel->fd));
    ibv_ack_cq_events(cq, 1);

    CHECK(!is_readable(context->async_fd) && perform(a, IBV_WR_SEND, mr, mr, 8) == IBV_WC_SUCCESS && is_readable(context->async_fd));
    expect_async(IBV_EVENT_SRQ_LIMIT_REACHED, srq);
    CHECK(!modify(a, (struct ibv_qp_attr){.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1}, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
    expect_async(IBV_EVENT_SQ_DRAINED, a.qp);
    CHECK(!modify(a, (struct ibv_qp_attr){.timeout = 17}, IBV_QP_TIMEOUT) && !modify(a, attributes(IBV_QPS_RTS, 0), IBV_QP_STATE));
    stranger.rkey++;
    CHECK(perform(a, IBV_WR_RDMA_READ, mr, &stranger, 8) == IBV_WC_REM_ACCESS_ERR);
    expect_async(IBV_EVENT_QP_ACCESS_ERR, b.qp);
    expect_async(IBV_EVENT_QP_LAST_WQE_REACHED, b.qp);

    // Sixteen flushed receives do not fit. The events of what is destroyed go with it.
    for (int n = 0; n < 16; n++) receive(a, mr);
    expect_async(IBV_EVENT_CQ_ERR, a.cq);
    CHECK(!ibv_req_notify_cq(b.cq, 0) && !modify(b, attributes(IBV_QPS_ERR, 0), IBV_QP_STATE));
    post(b, IBV_WR_SEND, 0, mr, mr, 8);
    CHECK(is_readable(channel->fd) && !ibv_destroy_qp(b.qp) && !ibv_destroy_cq(b.cq) && !is_readable(channel->fd));
    CHECK(!ibv_destroy_comp_channel(channel) && !ibv_destroy_srq(srq) && !is_readable(context->async_fd) && !ibv_dereg_mr(mr));
}

static void batches(void) {
    struct end a = new_end(NULL, NULL), b = new_end(NULL, NULL);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
    struct ibv_mr *mr = region(100);
    struct ibv_data_buf halves[] = {{"in two ", 7}, {"parts", 6}};
    join(a, b);
    int sizes[] = {5, 2, 2, 3, 2}, outcomes[] = {ENOMEM, EINVAL, 0, ENOMEM, 0};
    for (int batch = 0; batch < 5; batch++) {
        ibv_wr_start(qp);
        for (int n = 0; n < sizes[batch]; n++) {
            qp->wr_id = 10 * batch + n;
            ibv_wr_send_imm(qp, htonl(n));
            ibv_wr_set_inline_data_list(qp, 2, halves);
        }
        if (outcomes[batch] == EINVAL) ibv_wr_set_inline_data(qp, mr->addr, 100);
        CHECK(ibv_wr_complete(qp) == outcomes[batch]);
    }
    uint64_t ids[] = {20, 21, 40, 41};
    for (int n = 0; n < 4; n++) {
        receive(b, mr);
        struct ibv_wc wc = next_completion(b.cq);
        CHECK(wc.byte_len == 13 && ntohl(wc.imm_data) == ids[n] % 10 && !strcmp(mr->addr, "in two parts"));
        CHECK(next_completion(a.cq).wr_id == ids[n]);
    }
    CHECK(!ibv_dereg_mr(mr));
}

static volatile int threads_running;

static void *wait_for_cq(void *channel) {
    struct ibv_cq *cq;
    __sync_fetch_and_add(&threads_running, 1);
    ibv_get_cq_event(channel, &cq, &channel);
    return NULL;
}

static void *wait_for_cm(void *channel) {
    struct rdma_cm_event *event;
    __sync_fetch_and_add(&threads_running, 1);
    rdma_get_cm_event(channel, &event);
    return NULL;
}

static void *poll_for_ever(void *cq) {
    struct ibv_wc wc;
    for (__sync_fetch_and_add(&threads_running, 1);; pthread_testcancel()) ibv_poll_cq(cq, 1, &wc);
    return NULL;
}

static void cancel(void) {
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    struct rdma_event_channel *cm = rdma_create_event_channel();
    struct end a = new_end(channel, NULL), b = new_end(NULL, NULL);
    struct ibv_mr *mr = region(8);
    join(a, b);
    for (int round = 1; round <= 50; round++) {
        pthread_t threads[3];
        pthread_create(&threads[0], NULL, wait_for_cq, channel);
        pthread_create(&threads[1], NULL, wait_for_cm, cm);
        pthread_create(&threads[2], NULL, poll_for_ever, b.cq);
        while (threads_running < 3 * round) sched_yield();
        for (int n = 0; n < 3; n++) {
            void *outcome;
            CHECK(!pthread_cancel(threads[n]) && !pthread_join(threads[n], &outcome) && outcome == PTHREAD_CANCELED);
        }
        CHECK(perform(a, IBV_WR_RDMA_WRITE, mr, mr, 8) == IBV_WC_SUCCESS);
    }
    CHECK(!ibv_dereg_mr(mr));
    rdma_destroy_event_channel(cm);
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *channel) {
    struct rdma_cm_id *id;
    CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    return id;
}

static struct rdma_cm_id *expect_cm(struct rdma_event_channel *channel, enum rdma_cm_event_type type, const char *data) {
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(channel, &event) && event->event == type && (!data || !strcmp(event->param.conn.private_data, data)));
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static void give_qp(struct rdma_cm_id *id) {
    CHECK(!rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.cap = {16, 16, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1}));
}

// A synchronous identifier that is ready to connect.
static struct rdma_cm_id *toward(const char *ip, int port) {
    struct rdma_cm_id *id = new_id(NULL);
    CHECK(!rdma_resolve_addr(id, NULL, address(ip, port), 1000) && !rdma_resolve_route(id, 1000));
    give_qp(id);
    return id;
}

static struct rdma_cm_id *last_client;

// Registered before the libraries have been used, so it runs after anything that they register.
static void disconnect_at_exit(void) {
    if (!last_client) return;
    struct rdma_event_channel *clients = last_client->channel;
    CHECK(!rdma_migrate_id(last_client, NULL) && !rdma_disconnect(last_client));
    CHECK(last_client->event->event == RDMA_CM_EVENT_DISCONNECTED);
    rdma_destroy_event_channel(clients);
}

static void listeners(void) {
    struct rdma_event_channel *servers = rdma_create_event_channel(), *clients = rdma_create_event_channel();
    struct rdma_cm_id *v4 = new_id(servers), *v6 = new_id(servers), *other = new_id(servers);
    CHECK(!rdma_bind_addr(v4, address("0.0.0.0", 0)) && !v4->verbs && !rdma_listen(v4, 1));
    int port = ntohs(rdma_get_src_port(v4)), yes = 1;
    REFUSED(rdma_bind_addr(other, address("198.18.0.1", port)), EADDRINUSE);
    REFUSED(rdma_bind_addr(other, address("::", port)), EADDRINUSE);
    REFUSED(rdma_bind_addr(other, address("203.0.113.1", 0)), EADDRNOTAVAIL);
    CHECK(!rdma_bind_addr(other, address("198.18.0.1", 0)) && other->verbs);
    CHECK(!rdma_set_option(v6, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &yes, sizeof yes));
    CHECK(!rdma_bind_addr(v6, address("::", port)) && !rdma_listen(v6, 1));
    struct rdma_cm_id *unheard = toward("198.18.0.1", ntohs(rdma_get_src_port(other)));
    REFUSED(rdma_connect(unheard, NULL), ECONNREFUSED);

    char too_long[57] = {0};
    struct rdma_conn_param hello = {.private_data = "hello", .private_data_len = 6};
    struct rdma_cm_id *client = toward("2001:2::1", port), *child;
    REFUSED(rdma_connect(client, &(struct rdma_conn_param){.private_data = too_long, .private_data_len = 57}), EINVAL);
    CHECK(!rdma_migrate_id(client, clients) && !rdma_connect(client, &hello));
    child = expect_cm(servers, RDMA_CM_EVENT_CONNECT_REQUEST, "hello");
    CHECK(rdma_get_peer_addr(child)->sa_family == AF_INET6 && rdma_get_dst_port(child) == rdma_get_src_port(client));
    CHECK(!rdma_reject(child, "no", 3) && !rdma_destroy_id(child));
    expect_cm(clients, RDMA_CM_EVENT_REJECTED, "no");

    last_client = toward("127.0.0.1", port);
    CHECK(!rdma_migrate_id(last_client, clients) && !rdma_connect(last_client, &hello));
    give_qp(child = expect_cm(servers, RDMA_CM_EVENT_CONNECT_REQUEST, "hello"));
    CHECK(!rdma_destroy_id(v4) && !rdma_accept(child, &(struct rdma_conn_param){.private_data = "yes", .private_data_len = 4}));
    expect_cm(clients, RDMA_CM_EVENT_ESTABLISHED, "yes");
    CHECK(expect_cm(servers, RDMA_CM_EVENT_ESTABLISHED, NULL) == child);
    rdma_destroy_ep(unheard), rdma_destroy_ep(client), rdma_destroy_ep(other), rdma_destroy_ep(v6);
}

enum { MESSAGES = 40, WORDS = 1 << 18, FORK_PORT = 7500 };

static void fork_server(void) {
    struct rdma_cm_id *listener = new_id(NULL), *id;
    CHECK(!rdma_bind_addr(listener, address("0.0.0.0", FORK_PORT)) && !rdma_listen(listener, 1) && !rdma_get_request(listener, &id));
    give_qp(id);
    uint32_t *words = map(4 * WORDS, PROT_READ | PROT_WRITE);
    struct ibv_mr *mr = rdma_reg_msgs(id, words, 4 * WORDS);
    struct ibv_wc wc;
    CHECK(!rdma_accept(id, NULL));
    for (uint32_t message = 0; message < MESSAGES; message++) {
        CHECK(!rdma_post_recv(id, NULL, words, 4 * WORDS, mr) && rdma_get_recv_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
        for (uint32_t n = 0; n < WORDS; n++) CHECK(words[n] == message * WORDS + n);
    }
    puts("every byte is right");
}

// Forks while each message is on its way. The last child stays, and its process ID is printed.
static void fork_client(const char *server) {
    struct rdma_cm_id *id = toward(server, FORK_PORT);
    uint32_t *words = map(4 * WORDS, PROT_READ | PROT_WRITE);
    struct ibv_mr *mr = rdma_reg_msgs(id, words, 4 * WORDS);
    struct ibv_wc wc;
    CHECK(!rdma_connect(id, NULL));
    for (uint32_t message = 0; message < MESSAGES; message++) {
        for (uint32_t n = 0; n < WORDS; n++) words[n] = message * WORDS + n;
        CHECK(!rdma_post_send(id, NULL, words, 4 * WORDS, mr, 0));
        int status, stays = message == MESSAGES - 1, child = fork();
        if (!child) {
            memset(words, 0, 4 * WORDS);
            if (stays) sleep(300), _exit(0);
            REFUSED(rdma_post_send(id, NULL, words, 4, mr, 0), EIO);
            CHECK(!ibv_dereg_mr(mr));
            rdma_destroy_ep(id);
            if (message % 10 == 0) open_device(), gibibyte();
            exit(0);
        }
        CHECK(rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
        CHECK(stays ? printf("%d\n", child) : waitpid(child, &status, 0) == child && status == 0);
    }
}

int main(int argc, char **argv) {
    struct { const char *name; void (*play)(void); } scenes[] = {
        {"mistakes", mistakes}, {"memory", memory}, {"gibibyte", gibibyte}, {"handlers", handlers}, {"events", events},
        {"batches", batches}, {"cancel", cancel}, {"listeners", listeners}, {"fork-server", fork_server},
    };
    CHECK(argc > 1 && !atexit(disconnect_at_exit));
    open_device();
    if (!strcmp(argv[1], "fork-client")) return fork_client(argv[2]), 0;
    for (size_t n = 0; n < sizeof scenes / sizeof *scenes; n++) {
        if (!strcmp(argv[1], scenes[n].name)) return scenes[n].play(), 0;
    }
    return 2;
}
