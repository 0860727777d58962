//! Debian's `ibv_{rc,uc,ud}_pingpong`, in both roles, on both IP versions, with and without loss.
//!
//! These programs send from the buffer that they receive into, so they echo what we send.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use anyrdma::{
    CompletionKind, Destination, Error, GRH_LEN, Mtu, Psn, QpAddress, Qpn, Region, Request, Service,
};
use anyrdma_netns_tests::*;

use crate::guest::{Case, Guest, gid};

const ITERATIONS: u64 = 200;
/// What the programs fill their buffer with.
const FILL: u8 = 0x7B;
const Q_KEY: u32 = 0x1111_1111;

#[test]
fn rc() {
    run(Service::Rc, 2501);
}

#[test]
fn uc() {
    run(Service::Uc, 2503);
}

#[test]
fn ud() {
    run(Service::Ud, 1021);
}

fn run(service: Service, size: usize) {
    let program =
        format!("ibv_{}_pingpong -e -s {size} -n {ITERATIONS}", service.to_string().to_lowercase());
    let mut guest = Guest::boot(None, |case, us| {
        let server = if case.guest_leads { us.to_string() } else { String::new() };
        format!("{program} -g {} -p {} {server}", case.gid_index(), case.port())
    });
    for case in Case::all() {
        let end = guest.begin(case, service);
        let skip = if service == Service::Ud { GRH_LEN } else { 0 };
        let inbox = end.region(&vec![0; 64 * (skip + size)]);
        let mut player = Player { end, inbox, skip, size, destination: None };
        (0..64).for_each(|slot| player.post_receive(slot));
        player.swap_addresses(&guest, case, service);
        let dropped = if case.lossy && service != Service::Rc {
            player.play_through_losses(&guest, case)
        } else {
            player.play(&guest, case)
        };
        guest.assert_succeeded(case);
        assert_eq!(dropped > 0, case.lossy, "{case:?}");
        println!("{service} {case:?}: {dropped} packets dropped");
    }
}

struct Player {
    end: End,
    inbox: Region,
    skip: usize,
    size: usize,
    destination: Option<Destination>,
}

impl Player {
    /// The programs' own exchange: `LID:QPN:PSN:GID` in hexadecimal, from the client first.
    fn swap_addresses(&mut self, guest: &Guest, case: Case, service: Service) {
        let QpAddress { ip, qpn, psn, .. } = self.end.qp.address();
        let ours = format!("0000:{:06x}:{:06x}:{:032x}\0", qpn.get(), psn.get(), gid(ip).to_bits());
        let mut stream = if case.guest_leads { guest.accept(case) } else { guest.dial(case) };
        if !case.guest_leads {
            stream.write_all(ours.as_bytes()).unwrap();
        }
        let mut theirs = vec![0; ours.len()];
        stream.read_exact(&mut theirs).unwrap();
        let fields: Vec<_> = str::from_utf8(&theirs)
            .unwrap()
            .trim_end_matches('\0')
            .split(':')
            .map(|hex| u128::from_str_radix(hex, 16).unwrap())
            .collect();
        assert_eq!(fields[3], gid(case.guest_ip()).to_bits());
        let (qpn, psn) = (Qpn::new(fields[1] as u32), Psn::new(fields[2] as u32));
        if service == Service::Ud {
            self.destination = Some(self.end.qp.destination(case.guest_ip(), qpn, Q_KEY).unwrap());
        } else {
            self.end
                .qp
                .connect(&QpAddress::new(case.guest_ip(), qpn, psn, Mtu::new(1024).unwrap()))
                .unwrap();
        }
        if case.guest_leads {
            stream.write_all(ours.as_bytes()).unwrap();
            stream.read_exact(&mut [0; 5]).unwrap();
        } else {
            stream.write_all(b"done\0").unwrap();
        }
    }

    fn post_receive(&self, slot: u64) {
        let start = slot as usize * (self.skip + self.size);
        self.end.qp.receive(slot, self.inbox.slice(start..start + self.skip + self.size)).unwrap();
    }

    fn send(&self, bytes: &[u8]) {
        let region = self.end.region(bytes);
        let request = self
            .destination
            .as_ref()
            .map_or(Request::send(&region), |to| Request::send_to(&region, to));
        self.end.qp.post(request).unwrap();
    }

    /// The next message, if one comes in time. `finished` counts our sends that complete meanwhile.
    fn receive(&self, timeout: Duration, finished: &mut u64) -> Option<Vec<u8>> {
        loop {
            let done = match self.end.completions.wait(timeout) {
                Err(Error::Timeout(_)) => return None,
                outcome => outcome.unwrap(),
            };
            if done.kind == CompletionKind::Receive {
                let mut message = vec![0; done.len as usize - self.skip];
                self.inbox
                    .read(done.id as usize * (self.skip + self.size) + self.skip, &mut message);
                self.post_receive(done.id);
                return Some(message);
            }
            *finished += 1;
        }
    }

    /// Every message arrives, and is the echo of ours before it. Returns the packets dropped.
    fn play(&self, guest: &Guest, case: Case) -> u64 {
        let (mut echo, mut finished, mut dropped) = (vec![FILL; self.size], 0, 0);
        for iteration in 0..ITERATIONS {
            // The program exits on its last completion, and could not repeat a lost last ACK.
            if iteration == ITERATIONS - 2 {
                dropped = guest.switch.heal();
            }
            if case.guest_leads {
                assert!(
                    self.receive(PATIENCE, &mut finished).unwrap() == echo,
                    "{case:?}, iteration {iteration}"
                );
            }
            echo = random_bytes(self.size, iteration);
            self.send(&echo);
            if !case.guest_leads {
                assert!(
                    self.receive(PATIENCE, &mut finished).unwrap() == echo,
                    "{case:?}, iteration {iteration}"
                );
            }
        }
        (finished..ITERATIONS).for_each(|_| assert_eq!(self.end.wait().kind, CompletionKind::Send));
        dropped
    }

    /// UC and UD lose messages, and the programs never resend. So we do, after a silence, which
    /// draws the guest's next message whichever of the two was lost.
    fn play_through_losses(&self, guest: &Guest, case: Case) -> u64 {
        let (ours, start, mut received) = (random_bytes(self.size, 0), Instant::now(), 0);
        let mut take = || {
            let message = self.receive(Duration::from_millis(200), &mut 0)?;
            assert!(
                message == ours
                    || (case.guest_leads && received == 0 && message == vec![FILL; self.size]),
                "{case:?}"
            );
            received += 1;
            Some(())
        };
        if case.guest_leads {
            take();
        }
        while !guest.has_ended(case) {
            assert!(start.elapsed() < PATIENCE, "{case:?} never ends");
            self.send(&ours);
            take();
        }
        while take().is_some() {}
        let dropped = guest.switch.heal();
        assert!(
            received <= ITERATIONS && received + dropped >= ITERATIONS,
            "{case:?}: {received} arrived, {dropped} dropped"
        );
        dropped
    }
}
