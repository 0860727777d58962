//! Soundings: datagrams to the RDMA ports that ask an endpoint what the network has done to them.
//!
//! They have no ICRC, since they must get through the NAT that they are there to find.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::cm::gid;

/// No opcode of either protocol, and slot 0, so that any process on the host gets it.
const MAGIC: [u8; 8] = *b"\xFFecho\0\0\x01";

/// What a sounding is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Purpose {
    /// It asks for an answer to its source port.
    Query = 1,
    /// It also asks for a knock.
    QueryAndKnock = 2,
    /// It tells how a query came.
    Answer = 3,
    /// The same, sent to the asker's RDMA port from a new one, as a connection's packets would be.
    Knock = 4,
}

/// One sounding. In a query, only `purpose` and `nonce` count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sounding {
    /// What it is for.
    pub purpose: Purpose,
    /// The asker's choice, which comes back.
    pub nonce: u64,
    /// The query's, as it came.
    pub source: SocketAddr,
    /// The same.
    pub destination: IpAddr,
    /// The same.
    pub traffic_class: u8,
    /// The MTU of the interface that has the destination, or 0 if the endpoint is on another.
    pub mtu: u32,
}

impl Sounding {
    /// Its size, before any padding.
    pub const LEN: usize = 56;
    /// A shorter query gets no answer, so that all that it causes is less than itself.
    pub const MIN_QUERY_LEN: usize = 192;

    /// The least that a datagram with it must have, to be heeded.
    pub fn min_len(&self) -> usize {
        match self.purpose {
            Purpose::Query | Purpose::QueryAndKnock => Self::MIN_QUERY_LEN,
            Purpose::Answer | Purpose::Knock => Self::LEN,
        }
    }

    /// One with nothing to tell.
    pub fn query(purpose: Purpose, nonce: u64) -> Self {
        let nobody = IpAddr::from([0; 4]);
        let source = SocketAddr::new(nobody, 0);
        Self { purpose, nonce, source, destination: nobody, traffic_class: 0, mtu: 0 }
    }

    /// `None` for any other datagram.
    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<Self> {
        use Purpose::{Answer, Knock, Query, QueryAndKnock};
        let (&[purpose, traffic_class, high, low], rest) =
            datagram.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (mtu, rest) = rest.split_first_chunk()?;
        let (nonce, rest) = rest.split_first_chunk()?;
        let [source, destination] = rest.as_chunks::<16>().0.first_chunk::<2>()?;
        let ip = |bytes: &[u8; 16]| Ipv6Addr::from(*bytes).to_canonical();
        Some(Self {
            purpose: [Query, QueryAndKnock, Answer, Knock]
                .into_iter()
                .find(|&known| known as u8 == purpose)?,
            nonce: u64::from_be_bytes(*nonce),
            source: SocketAddr::new(ip(source), u16::from_be_bytes([high, low])),
            destination: ip(destination),
            traffic_class,
            mtu: u32::from_be_bytes(*mtu),
        })
    }

    /// Its bytes, padded to `len` if that is more.
    pub fn to_bytes(&self, len: usize) -> Vec<u8> {
        let mut bytes = [
            &MAGIC[..],
            &[self.purpose as u8, self.traffic_class],
            &self.source.port().to_be_bytes(),
            &self.mtu.to_be_bytes(),
            &self.nonce.to_be_bytes(),
            &gid(self.source.ip()).octets(),
            &gid(self.destination).octets(),
        ]
        .concat();
        bytes.resize(len.max(Self::LEN), 0);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_as_it_was_written_and_no_shorter_one_does() {
        let sounding = Sounding {
            source: "192.0.2.1:4660".parse().unwrap(),
            destination: "2001:db8::1".parse().unwrap(),
            traffic_class: 0x6A,
            mtu: 9001,
            ..Sounding::query(Purpose::Answer, 7)
        };
        let bytes = sounding.to_bytes(0);
        assert_eq!(bytes[8..24], [3, 0x6A, 0x12, 0x34, 0, 0, 0x23, 0x29, 0, 0, 0, 0, 0, 0, 0, 7]);
        assert_eq!((bytes.len(), Sounding::parse(&bytes)), (Sounding::LEN, Some(sounding)));
        assert!((0..bytes.len()).all(|len| Sounding::parse(&bytes[..len]).is_none()));
    }
}
