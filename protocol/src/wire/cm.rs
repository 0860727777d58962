//! Connection management messages: 256-byte management datagrams between two queue pairs 1.
//!
//! Offsets here count from the end of the 24-byte common header, as the specification's do.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::Malformed;
use super::roce::{Mtu, Psn, Qpn, Service};

/// The size of every message.
pub const LEN: usize = 256;
/// The Q_Key of queue pair 1.
pub const Q_KEY: u32 = 0x8001_0000;

/// Base version, class, class version and method.
const PREAMBLE: [u8; 4] = [1, 0x07, 2, 0x03];
const HEADER_LEN: usize = 24;
const BODY_LEN: usize = LEN - HEADER_LEN;
/// The addresses at the start of a request's private data.
const IP_HEADER_LEN: usize = 36;
/// How long each end may take to answer, as 4.096 us x 2^code, and how often to ask. Linux repeats
/// a lost reply only after the first, which is a second.
const OUR_TIMEOUT: u8 = 18;
const THEIR_TIMEOUT: u8 = 20;
const MAX_RETRIES: u8 = 15;

mod attribute {
    pub(super) const REQ: u16 = 0x10;
    pub(super) const MRA: u16 = 0x11;
    pub(super) const REJ: u16 = 0x12;
    pub(super) const REP: u16 = 0x13;
    pub(super) const RTU: u16 = 0x14;
    pub(super) const DREQ: u16 = 0x15;
    pub(super) const DREP: u16 = 0x16;
    pub(super) const SIDR_REQ: u16 = 0x17;
    pub(super) const SIDR_REP: u16 = 0x18;
}

/// A range of port numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortSpace(pub u16);

impl PortSpace {
    /// For RC.
    pub const TCP: Self = Self(0x0106);
    /// For UD.
    pub const UDP: Self = Self(0x0111);
    /// For any service.
    pub const IB: Self = Self(0x013F);
}

/// Who asks, and for which listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses {
    /// The range that both ports are from.
    pub space: PortSpace,
    /// The side that connects.
    pub client: SocketAddr,
    /// The side that listens.
    pub server: SocketAddr,
}

/// What each side says of its queue pair. For UD only the first two fields count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// Its number.
    pub qpn: Qpn,
    /// What a datagram to it must carry.
    pub q_key: u32,
    /// The first PSN that it expects to *receive*.
    pub psn: Psn,
    /// READs and atomics that it lets the peer have outstanding.
    pub responder_resources: u8,
    /// READs and atomics that it would like to have outstanding.
    pub initiator_depth: u8,
    /// The three-bit RNR retry count for the *peer's* queue pair.
    pub rnr_retries: u8,
    /// Whether it reports receive credits.
    pub flow_control: bool,
    /// Whether it has a shared receive queue.
    pub has_srq: bool,
}

/// What the client settles for both sides of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// RC or UC.
    pub service: Service,
    /// The path MTU.
    pub mtu: Mtu,
    /// DSCP in the upper six bits.
    pub traffic_class: u8,
    /// The wait for an ACK, as 4.096 us x 2^code.
    pub ack_timeout: u8,
    /// The three-bit retry count.
    pub retries: u8,
}

/// The bytes that an application adds to a message. They arrive padded with zeros to their limit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PrivateData(pub Vec<u8>);

impl PrivateData {
    /// The limit in a request for a connection.
    pub const IN_REQUEST: usize = BODY_LEN - 140 - IP_HEADER_LEN;
    /// The limit in the reply to one.
    pub const IN_REPLY: usize = BODY_LEN - 36;
    /// The limit in the rejection of one.
    pub const IN_REJECTION: usize = BODY_LEN - 84;
    /// The limit in a request for a UD queue pair's address.
    pub const IN_LOOKUP: usize = BODY_LEN - 16 - IP_HEADER_LEN;
    /// The limit in the answer to one, be it yes or no.
    pub const IN_LOOKUP_REPLY: usize = BODY_LEN - 96;
}

/// Why a connection was refused or given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reason(pub u16);

#[allow(missing_docs)]
impl Reason {
    pub const NO_RESOURCES: Self = Self(3);
    pub const TIMEOUT: Self = Self(4);
    pub const UNKNOWN_CONNECTION: Self = Self(6);
    pub const NO_LISTENER: Self = Self(8);
    pub const WRONG_SERVICE: Self = Self(9);
    pub const WRONG_MTU: Self = Self(26);
    pub const APPLICATION: Self = Self(28);
}

/// The message that another refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Subject {
    Request = 0,
    Reply = 1,
    Other = 2,
}

/// What a message says.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Body {
    /// REQ: asks for a connection. The `hosts` are the client's and the server's GID.
    Request {
        addresses: Addresses,
        hosts: (IpAddr, IpAddr),
        path: Path,
        offer: Offer,
        data: PrivateData,
    },
    /// MRA: the answer will take up to 4.096 us x 2^`timeout` longer.
    Wait { subject: Subject, timeout: u8 },
    /// REJ.
    Reject { subject: Subject, reason: Reason, data: PrivateData },
    /// REP: accepts a request.
    Reply { offer: Offer, data: PrivateData },
    /// RTU: confirms a reply.
    Ready,
    /// DREQ, with the *recipient's* queue pair.
    Disconnect(Qpn),
    /// DREP.
    Disconnected,
    /// SIDR REQ: asks for a UD queue pair's address.
    Lookup { addresses: Addresses, data: PrivateData },
    /// SIDR REP. A `status` of 0 means yes, 1 that nobody listens, and 2 a refusal.
    LookupReply { status: u8, service_id: u64, offer: Offer, data: PrivateData },
}

/// A whole message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// An answer repeats the question's.
    pub transaction: u64,
    /// The sender's name for the connection.
    pub from: u32,
    /// The recipient's, or 0 while the sender does not know it.
    pub to: u32,
    /// The rest.
    pub body: Body,
}

impl Body {
    /// The answer to a lookup that fails.
    pub fn refuse_lookup(service_id: u64, reason: Reason, data: PrivateData) -> Self {
        let status = if reason == Reason::NO_LISTENER { 1 } else { 2 };
        Self::LookupReply { status, service_id, offer: Offer::default(), data }
    }
}

impl Addresses {
    /// The listener, as the wire names it.
    pub fn service_id(&self) -> u64 {
        u64::from(self.space.0) << 16 | u64::from(self.server.port())
    }

    fn parse(fields: Reader<'_>, private: usize) -> Result<Self, Malformed> {
        let ip = |at| match (fields.u8(private), fields.u8(private + 1) >> 4) {
            (0, 4) => Ok(Ipv4Addr::from(fields.bytes::<4>(at + 12)).into()),
            (0, 6) => Ok(Ipv6Addr::from(fields.bytes::<16>(at)).into()),
            _ => Err(Malformed::Version),
        };
        Ok(Self {
            space: PortSpace(fields.u16(12)),
            client: SocketAddr::new(ip(private + 4)?, fields.u16(private + 2)),
            server: SocketAddr::new(ip(private + 20)?, fields.u16(14)),
        })
    }

    fn emit(&self, out: &mut Writer<'_>, private: usize) {
        // Unlike in a GID, no ffff comes before an IPv4 address.
        let ip = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_compatible().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        out.put(8, &self.service_id().to_be_bytes());
        out.put(private + 1, &[if self.server.is_ipv4() { 0x40 } else { 0x60 }]);
        out.put(private + 2, &self.client.port().to_be_bytes());
        out.put(private + 4, &ip(self.client));
        out.put(private + 20, &ip(self.server));
    }
}

impl Message {
    /// Parses the payload of a datagram for queue pair 1.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let bytes = bytes.first_chunk::<LEN>().ok_or(Malformed::Truncated)?;
        let (header, fields) = (Reader(bytes), Reader(&bytes[HEADER_LEN..]));
        if header.bytes(0) != PREAMBLE {
            return Err(Malformed::Version);
        }
        let (mut from, mut to) = (fields.u32(0), fields.u32(4));
        let subject = match fields.u8(8) >> 6 {
            0 => Subject::Request,
            1 => Subject::Reply,
            _ => Subject::Other,
        };
        let body = match header.u16(16) {
            attribute::REQ => {
                to = 0;
                parse_request(fields)?
            }
            attribute::MRA => Body::Wait { subject, timeout: fields.u8(9) >> 3 },
            attribute::REJ => {
                Body::Reject { subject, reason: Reason(fields.u16(10)), data: fields.rest(84) }
            }
            attribute::REP => Body::Reply {
                offer: Offer {
                    qpn: Qpn::new(fields.u24(12)),
                    q_key: fields.u32(8),
                    psn: Psn::new(fields.u24(20)),
                    responder_resources: fields.u8(24),
                    initiator_depth: fields.u8(25),
                    rnr_retries: fields.u8(27) >> 5,
                    flow_control: fields.u8(26) & 1 != 0,
                    has_srq: fields.u8(27) & 0x10 != 0,
                },
                data: fields.rest(36),
            },
            attribute::RTU => Body::Ready,
            attribute::DREQ => Body::Disconnect(Qpn::new(fields.u24(8))),
            attribute::DREP => Body::Disconnected,
            attribute::SIDR_REQ => {
                to = 0;
                Body::Lookup {
                    addresses: Addresses::parse(fields, 16)?,
                    data: fields.rest(16 + IP_HEADER_LEN),
                }
            }
            attribute::SIDR_REP => {
                (from, to) = (0, from);
                Body::LookupReply {
                    status: fields.u8(4),
                    service_id: u64::from_be_bytes(fields.bytes(12)),
                    offer: Offer {
                        qpn: Qpn::new(fields.u24(8)),
                        q_key: fields.u32(20),
                        ..Offer::default()
                    },
                    data: fields.rest(96),
                }
            }
            _ => return Err(Malformed::Opcode),
        };
        Ok(Self { transaction: u64::from_be_bytes(header.bytes(8)), from, to, body })
    }

    /// The bytes of the message, as the device with this GUID sends it. Private data past its
    /// limit is cut off.
    pub fn emit(&self, guid: u64) -> [u8; LEN] {
        let mut bytes = [0; LEN];
        let (header, fields) = bytes.split_at_mut(HEADER_LEN);
        let (mut header, mut out) = (Writer(header), Writer(fields));
        out.put(0, &self.from.to_be_bytes());
        out.put(4, &self.to.to_be_bytes());
        let attribute = self.emit_body(&mut out, guid);
        header.put(0, &PREAMBLE);
        header.put(8, &self.transaction.to_be_bytes());
        header.put(16, &attribute.to_be_bytes());
        bytes
    }

    fn emit_body(&self, out: &mut Writer<'_>, guid: u64) -> u16 {
        match &self.body {
            Body::Request { addresses, hosts, path, offer, data } => {
                addresses.emit(out, 140);
                out.put(16, &guid.to_be_bytes());
                emit_request(out, *hosts, path, offer);
                out.put(140 + IP_HEADER_LEN, &data.0);
                attribute::REQ
            }
            Body::Wait { subject, timeout } => {
                out.put(8, &[(*subject as u8) << 6, timeout << 3]);
                attribute::MRA
            }
            Body::Reject { subject, reason, data } => {
                out.put(8, &[(*subject as u8) << 6]);
                out.put(10, &reason.0.to_be_bytes());
                // We may not know the recipient's ID yet, so it finds the connection by our GUID.
                if *reason == Reason::TIMEOUT {
                    out.put(9, &[8 << 1]);
                    out.put(12, &guid.to_be_bytes());
                }
                out.put(84, &data.0);
                attribute::REJ
            }
            Body::Reply { offer, data } => {
                out.put(8, &offer.q_key.to_be_bytes());
                out.put_u24(12, offer.qpn.get());
                out.put_u24(20, offer.psn.get());
                out.put(24, &[offer.responder_resources, offer.initiator_depth]);
                out.put(26, &[offer.flow_control.into()]);
                out.put(27, &[offer.rnr_retries << 5 | u8::from(offer.has_srq) << 4]);
                out.put(28, &guid.to_be_bytes());
                out.put(36, &data.0);
                attribute::REP
            }
            Body::Ready => attribute::RTU,
            Body::Disconnect(qpn) => {
                out.put_u24(8, qpn.get());
                attribute::DREQ
            }
            Body::Disconnected => attribute::DREP,
            Body::Lookup { addresses, data } => {
                out.put(4, &[0xFF, 0xFF, 0, 0]);
                addresses.emit(out, 16);
                out.put(16 + IP_HEADER_LEN, &data.0);
                attribute::SIDR_REQ
            }
            Body::LookupReply { status, service_id, offer, data } => {
                out.put(0, &self.to.to_be_bytes());
                out.put(4, &[*status, 0, 0, 0]);
                out.put_u24(8, offer.qpn.get());
                out.put(12, &service_id.to_be_bytes());
                out.put(20, &offer.q_key.to_be_bytes());
                out.put(96, &data.0);
                attribute::SIDR_REP
            }
        }
    }
}

fn parse_request(fields: Reader<'_>) -> Result<Body, Malformed> {
    let gid = |at| Ipv6Addr::from(fields.bytes::<16>(at)).to_canonical();
    // The second field marks XRC.
    let service = match (fields.u8(43) >> 1 & 3, fields.u8(51) & 7) {
        (0, 0) => Service::Rc,
        (1, 0) => Service::Uc,
        _ => return Err(Malformed::Opcode),
    };
    Ok(Body::Request {
        addresses: Addresses::parse(fields, 140)?,
        hosts: (gid(56), gid(72)),
        path: Path {
            service,
            mtu: Mtu::from_code((fields.u8(50) >> 4).into()).ok_or(Malformed::Payload)?,
            traffic_class: fields.u8(92),
            ack_timeout: fields.u8(95) >> 3,
            retries: fields.u8(47) & 7,
        },
        offer: Offer {
            qpn: Qpn::new(fields.u24(32)),
            q_key: fields.u32(28),
            psn: Psn::new(fields.u24(44)),
            responder_resources: fields.u8(35),
            initiator_depth: fields.u8(39),
            rnr_retries: fields.u8(50) & 7,
            flow_control: fields.u8(43) & 1 != 0,
            has_srq: fields.u8(51) & 8 != 0,
        },
        data: fields.rest(140 + IP_HEADER_LEN),
    })
}

fn emit_request(out: &mut Writer<'_>, hosts: (IpAddr, IpAddr), path: &Path, offer: &Offer) {
    let transport = u8::from(path.service == Service::Uc) << 1;
    out.put(28, &offer.q_key.to_be_bytes());
    out.put_u24(32, offer.qpn.get());
    out.put(35, &[offer.responder_resources]);
    out.put(39, &[offer.initiator_depth]);
    out.put(43, &[THEIR_TIMEOUT << 3 | transport | u8::from(offer.flow_control)]);
    out.put_u24(44, offer.psn.get());
    out.put(47, &[OUR_TIMEOUT << 3 | path.retries & 7]);
    out.put(48, &[0xFF; 2]);
    out.put(50, &[path.mtu.code() << 4 | offer.rnr_retries & 7]);
    out.put(51, &[MAX_RETRIES << 4 | u8::from(offer.has_srq) << 3]);
    // Ethernet has no LIDs, and all ones says so.
    out.put(52, &[0xFF; 4]);
    out.put(56, &gid(hosts.0).octets());
    out.put(72, &gid(hosts.1).octets());
    out.put(92, &[path.traffic_class, 64, 0, path.ack_timeout << 3]);
}

/// An address as a GID.
pub fn gid(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// Big-endian fields at constant offsets of a message whose length has been checked.
#[derive(Clone, Copy)]
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn bytes<const N: usize>(self, at: usize) -> [u8; N] {
        std::array::from_fn(|nth| self.0[at + nth])
    }

    fn u8(self, at: usize) -> u8 {
        self.0[at]
    }

    fn u16(self, at: usize) -> u16 {
        u16::from_be_bytes(self.bytes(at))
    }

    fn u24(self, at: usize) -> u32 {
        self.u32(at) >> 8
    }

    fn u32(self, at: usize) -> u32 {
        u32::from_be_bytes(self.bytes(at))
    }

    fn rest(self, at: usize) -> PrivateData {
        PrivateData(self.0[at..].to_vec())
    }
}

struct Writer<'a>(&'a mut [u8]);

impl Writer<'_> {
    fn put(&mut self, at: usize, bytes: &[u8]) {
        self.0[at..].iter_mut().zip(bytes).for_each(|(out, byte)| *out = *byte);
    }

    fn put_u24(&mut self, at: usize, value: u32) {
        self.put(at, &value.to_be_bytes()[1..]);
    }
}
