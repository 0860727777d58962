//! Reads capture files, one frame at a time.

use std::io::Read;

use anyhow::{Context, Result, anyhow, bail};
use anyrdma_protocol::wire::ip::Datagram;
use pcap_file::DataLink;
use pcap_file::pcap::PcapReader;
use pcap_file::pcapng::{Block, PcapNgReader};

/// The reader keeps each one's description until its section ends.
const MAX_INTERFACES: usize = 4096;

/// A captured frame that holds a UDP datagram.
pub(super) struct Frame<'a> {
    /// Its place in the file, from 1, as Wireshark counts.
    pub(super) number: u64,
    pub(super) datagram: Datagram<'a>,
    /// The capture kept only its start.
    pub(super) is_cut: bool,
}

/// Visits every UDP frame, and returns the number of all frames.
pub(super) fn read(
    mut input: impl Read,
    mut visit: impl FnMut(&Frame<'_>) -> Result<()>,
) -> Result<u64> {
    let mut magic = Vec::new();
    input.by_ref().take(4).read_to_end(&mut magic)?;
    let input = magic.as_slice().chain(input);
    let mut number = 0;
    // A record is a link type, the captured bytes and the length on the wire, unless it is damaged.
    let mut take = |record: Option<(DataLink, &[u8], u32)>| {
        let (link, bytes, wire_len) = record
            .ok_or_else(|| anyhow!("the file is damaged or cut short after frame {number}"))?;
        number += 1;
        let is_cut = bytes.len() < wire_len as usize;
        datagram(link, bytes)?.map_or(Ok(()), |datagram| visit(&Frame { number, datagram, is_cut }))
    };
    let bad_header = "the file's header is damaged or cut short";
    match magic[..] {
        [0x0A, 0x0D, 0x0D, 0x0A] => {
            let mut reader = PcapNgReader::new(input).ok().context(bad_header)?;
            while let Some(block) = reader.next_block() {
                let Ok((block, state)) = block else { return take(None).map(|()| 0) };
                if state.interfaces().len() > MAX_INTERFACES {
                    bail!(
                        "it has over {MAX_INTERFACES} interfaces, which is the limit; capture on fewer"
                    );
                }
                let (interface, bytes, wire_len) = match &block {
                    Block::EnhancedPacket(packet) => {
                        (packet.interface_id, &packet.data, packet.original_len)
                    }
                    Block::Packet(packet) => {
                        (packet.interface_id.into(), &packet.data, packet.original_len)
                    }
                    Block::SimplePacket(packet) => (0, &packet.data, packet.original_len),
                    _ => continue,
                };
                take(
                    state
                        .interfaces()
                        .get(interface as usize)
                        .map(|interface| (interface.linktype, &bytes[..], wire_len)),
                )?;
            }
        }
        [0xA1, 0xB2, _, _] | [_, _, 0xB2, 0xA1] => {
            let mut reader = PcapReader::new(input).ok().context(bad_header)?;
            let link = reader.header().datalink;
            while let Some(packet) = reader.next_raw_packet() {
                take(packet.as_ref().ok().map(|packet| (link, &packet.data[..], packet.orig_len)))?;
            }
        }
        [] => bail!("the file is empty"),
        [0x1F, 0x8B, ..] => bail!("the file is compressed; run: zcat FILE | anyrdma decode -"),
        _ => bail!("not a pcap or pcapng file; write one with --capture, or with tcpdump -w"),
    }
    Ok(number)
}

fn datagram(link: DataLink, bytes: &[u8]) -> Result<Option<Datagram<'_>>> {
    let ether_type_at = |offset: usize| {
        bytes.get(offset..).and_then(<[u8]>::first_chunk).map(|field| u16::from_be_bytes(*field))
    };
    let ip_version_at =
        |offset: usize| bytes.get(offset).map(|byte| if byte >> 4 == 6 { 0x86DD } else { 0x0800 });
    let (ether_type, header_len) = match link {
        DataLink::ETHERNET => (ether_type_at(12), 14),
        DataLink::LINUX_SLL => (ether_type_at(14), 16),
        DataLink::LINUX_SLL2 => (ether_type_at(0), 20),
        DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => (ip_version_at(0), 0),
        DataLink::NULL | DataLink::LOOP => (ip_version_at(4), 4),
        other => {
            bail!("its link type is {other:?}; capture on an Ethernet interface, or on \"any\"")
        }
    };
    Ok(ether_type.and_then(|ether_type| Datagram::parse(ether_type, bytes.into(), header_len).ok()))
}
