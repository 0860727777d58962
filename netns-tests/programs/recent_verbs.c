// The calls that rdma-core gained after version 44. It needs the headers of version 65 or later.

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "line %d: %s (errno %d)\n", __LINE__, #condition, errno); \
            exit(1); \
        } \
    } while (0)

enum { SIZE = 8192, IOVA = 0x10000, ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

// Has a queue pair that is connected to itself write 6 bytes.
static void write_to(struct ibv_mr *from, uint64_t address, uint32_t key) {
    struct ibv_cq *cq = ibv_create_cq(from->context, 1, NULL, NULL, 0);
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(from->pd, &init);
    CHECK(qp);
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ACCESS, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = qp->qp_num, .timeout = 18, .retry_cnt = 7, .ah_attr = {.is_global = 1, .port_num = 1},
    };
    CHECK(!ibv_query_gid(from->context, 1, 0, &attr.ah_attr.grh.dgid));
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                        IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
    struct ibv_sge sge = {(uintptr_t)from->addr, 6, from->lkey};
    struct ibv_send_wr *bad, wr = {
        .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {address, key},
    };
    CHECK(!ibv_post_send(qp, &wr, &bad));
    struct ibv_wc wc;
    int polled;
    while (!(polled = ibv_poll_cq(cq, 1, &wc))) {}
    CHECK(polled == 1 && wc.status == IBV_WC_SUCCESS);
    CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq));
}

int main(void) {
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    CHECK(context);
    struct ibv_pd *pd = ibv_alloc_pd(context), *other = ibv_alloc_pd(context);

    uint64_t speed;
    CHECK(!ibv_query_port_speed(context, 1, &speed) && speed == 250);
    CHECK(ibv_query_port_speed(context, 2, &speed) == EINVAL);
    CHECK(!strcmp(ibv_wr_opcode_str(IBV_WR_ATOMIC_WRITE), "atomic-write"));

    struct ibv_buf *buf;
    CHECK(!ibv_alloc_buf(pd, 0, &buf) && errno == EINVAL);
    char *bytes = ibv_alloc_buf(pd, SIZE, &buf);
    CHECK(bytes && (uintptr_t)bytes % 4096 == 0);
    CHECK(ibv_export_buf_dmabuf_fd(buf) == -1 && errno == ENODATA);
    CHECK(!ibv_reg_buf_mr(other, buf, bytes, SIZE, ACCESS) && errno == EINVAL);
    CHECK(!ibv_reg_buf_mr(pd, buf, bytes + 1, SIZE, ACCESS) && errno == EINVAL);
    CHECK(!ibv_reg_buf_mr(pd, buf, bytes - 1, 1, ACCESS) && errno == EINVAL);
    struct ibv_mr *whole = ibv_reg_buf_mr(pd, buf, bytes, SIZE, ACCESS);
    CHECK(whole);

    struct ibv_mr_init_attr attr = {.length = 100, .access = ACCESS, .iova = IOVA, .addr = bytes + 4096, .buf = buf};
    CHECK(!ibv_reg_mr_ex(pd, &attr) && errno == EINVAL);
    attr.comp_mask = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA;
    CHECK(!ibv_reg_mr_ex(pd, &attr) && errno == EOPNOTSUPP);
    attr.comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_BUF | IBV_REG_MR_MASK_IOVA;
    CHECK(!ibv_reg_mr_ex(other, &attr) && errno == EINVAL);
    struct ibv_mr *part = ibv_reg_mr_ex(pd, &attr);
    CHECK(part);
    strcpy(bytes, "hello");
    write_to(whole, IOVA + 8, part->rkey);
    CHECK(!strcmp(bytes + 4096 + 8, "hello"));

    struct ibv_comp_cntr_init_attr counter = {0};
    CHECK(!ibv_create_comp_cntr(context, &counter) && errno == EOPNOTSUPP);
    CHECK(!ibv_dereg_mr(part) && !ibv_dereg_mr(whole));
    ibv_free_buf(buf);
    CHECK(!ibv_reg_mr(pd, bytes, SIZE, ACCESS) && errno == EFAULT);
    puts("all is as documented");
}
