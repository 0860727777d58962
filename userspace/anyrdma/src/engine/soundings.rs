//! Answers the soundings of another host's `doctor`, and passes on those for this host's.

use std::net::SocketAddr;

use anyrdma_protocol::wire::sounding::{Purpose, Sounding};

use crate::link::udp::{Courier, Receiver};
use crate::share::name::{Mailbox, Name};

/// `sounding` has come to `port`, whose common socket is among `commons`.
pub(super) fn handle(
    (sounding, port): (Sounding, u16),
    commons: &[Receiver],
    courier: &Courier,
    mailbox: &Mailbox,
) {
    let send = |socket, purpose, to| {
        let bytes = Sounding { purpose, ..sounding }.to_bytes(0);
        courier.drop_off(socket, &bytes, sounding.destination, to);
    };
    match sounding.purpose {
        Purpose::Query | Purpose::QueryAndKnock => {
            // From the port that was asked, or NAT would not let it back.
            let common = commons.iter().find(|common| common.port == port);
            send(common.map(|common| &common.socket), Purpose::Answer, sounding.source);
            if sounding.purpose == Purpose::QueryAndKnock {
                send(None, Purpose::Knock, SocketAddr::new(sounding.source.ip(), port));
            }
        }
        // Nobody may be waiting for it any more.
        Purpose::Knock => {
            drop(mailbox.send_to(Name::Sounding(sounding.nonce), &sounding.to_bytes(0)))
        }
        Purpose::Answer => {}
    }
}
