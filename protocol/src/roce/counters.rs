//! What a device counts. Names are those of RDMA NICs, where one exists.

crate::counters! {
    /// Totals over all queue pairs of a device, since it was created.
    pub struct Counters {
        /// Packets handed to the link.
        tx_packets,
        /// Well-formed packets received.
        rx_packets,
        /// The payload of data packets sent, resent ones included.
        tx_bytes,
        /// The payload of data packets that have reached a queue pair.
        rx_bytes,
        /// Packets sent again, and READ responses asked for again.
        retransmits,
        /// Timeouts while waiting for an acknowledgement.
        local_ack_timeout_err,
        /// Sequence NAKs received.
        packet_seq_err,
        /// Times that a later answer showed a READ or atomic response to be lost.
        implied_nak_seq_err,
        /// RNR NAKs received.
        rnr_nak_retry_err,
        /// Packets that came ahead of their turn.
        out_of_sequence,
        /// Packets that had come before.
        duplicate_request,
        /// Requests that found no receive posted.
        out_of_buffer,
        /// Requests refused for their key, range or rights.
        resp_remote_access_errors,
        /// Requests refused for any other reason.
        resp_invalid_requests,
        /// Packets that came with an ECN congestion mark.
        np_ecn_marked_roce_packets,
        /// Congestion notifications sent.
        np_cnp_sent,
        /// Congestion notifications received.
        rp_cnp_handled,
        /// Connections whose peer has agreed to the extension.
        extended_connections,
        /// Probes sent, because packets went unreported.
        tail_probes,
        /// Packets that came without their payload, which a switch had cut off.
        rx_trimmed,
        /// Early packets dropped for want of room.
        dropped_too_early,
        /// Packets dropped because their queue pair does not exist.
        dropped_unknown_qp,
        /// Packets dropped because their queue pair's state or service does not take them.
        dropped_wrong_state,
        /// Packets dropped for their source address, P_Key or Q_Key.
        dropped_wrong_sender,
        /// Events dropped because too many were waiting.
        dropped_events,
    }
}

impl Counters {
    pub(super) fn count_refusal(&mut self, failure: super::Failure) {
        match failure {
            super::Failure::Denied(_) => self.resp_remote_access_errors += 1,
            _ => self.resp_invalid_requests += 1,
        }
    }
}
