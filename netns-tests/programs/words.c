// Prints every word and rate that the libraries have a table for.
#include <rdma/rdma_cma.h>
#include <stdio.h>

int main(void) {
    for (int n = -1; n < 30; n++) {
        printf("%d: %s | %s | %s | %s | %s | %d %d %d %d\n", n, ibv_node_type_str(n), ibv_port_state_str(n),
               ibv_event_type_str(n), ibv_wc_status_str(n), rdma_event_str(n), ibv_rate_to_mbps(n), ibv_rate_to_mult(n),
               mbps_to_ibv_rate(ibv_rate_to_mbps(n)), mult_to_ibv_rate(ibv_rate_to_mult(n)));
    }
}
