//! What a device counts.

crate::counters! {
    /// Totals over all channels and jetties of a device, since it was created.
    pub struct Counters {
        /// Packets handed to the link.
        ub_tx_packets,
        /// Well-formed packets received.
        ub_rx_packets,
        /// The payload of reliable packets sent, resent ones included.
        ub_tx_bytes,
        /// The payload of reliable packets that have reached a channel.
        ub_rx_bytes,
        /// Data packets sent again.
        ub_retransmits,
        /// Timeouts while waiting for an acknowledgement.
        ub_timeouts,
        /// Data packets that came beyond a hole.
        ub_out_of_order,
        /// Data packets that had come before.
        ub_duplicates,
        /// Packets that came with an ECN congestion mark.
        ub_ecn_marked,
        /// Congestion notifications sent.
        ub_cnp_sent,
        /// Congestion notifications received.
        ub_cnp_handled,
        /// Packets that came with a tag.
        ub_tagged,
        /// Packets that came without their payload, which a switch had cut off.
        ub_trimmed,
        /// Probes sent, because packets went unreported.
        ub_tail_probes,
        /// Transactions that we refused for want of a posted receive.
        ub_not_ready,
        /// Transactions that we refused because they came before their turn.
        ub_too_early,
        /// Transactions that we refused for good.
        ub_refused,
        /// Transactions that we sent again after a refusal.
        ub_transaction_retries,
        /// Channels established.
        ub_channels_opened,
        /// Channels released as idle.
        ub_channels_released,
        /// Channels given up, or reset by the peer.
        ub_channels_failed,
        /// Requests for a channel that met a limit.
        ub_setups_refused,
        /// Packets dropped because their channel or their endpoint does not exist.
        ub_dropped_unknown,
        /// Packets dropped because they do not fit their channel's window, MTU or backlog of answers.
        ub_dropped_invalid,
        /// Unreliable Sends dropped for their jetty or token, or for want of a receive.
        ub_dropped_datagrams,
    }
}
