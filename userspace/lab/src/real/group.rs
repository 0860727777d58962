//! The ranks of a run. Each has a TCP connection to rank 0, which carries a line of JSON at a time.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Failure, MAX_RUN};

/// A rank may have a whole run to finish before it speaks.
pub(super) const PATIENCE: Duration = MAX_RUN.saturating_add(Duration::from_secs(60));
const MAX_MESSAGE: usize = 256 << 20;
const CLOCK_READINGS: usize = 8;

pub(crate) struct Link {
    /// That of the other end.
    pub(super) name: String,
    stream: BufReader<TcpStream>,
}

impl Link {
    pub(super) fn new(name: String, stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(PATIENCE))?;
        // A host that vanishes is given up long before one that is only slow.
        rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
        rustix::net::sockopt::set_tcp_keepidle(&stream, Duration::from_secs(10))?;
        rustix::net::sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(2))?;
        Ok(Self { name, stream: BufReader::new(stream) })
    }

    pub(super) fn send(&mut self, message: &impl Serialize) -> Result<(), Failure> {
        let mut line = serde_json::to_vec(message).map_err(Failure::new)?;
        line.push(b'\n');
        self.stream.get_mut().write_all(&line).map_err(|cause| self.lost(&cause))
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Failure> {
        self.receive_within(PATIENCE, MAX_MESSAGE)
    }

    pub(super) fn receive_within<T: DeserializeOwned>(
        &mut self,
        patience: Duration,
        most: usize,
    ) -> Result<T, Failure> {
        let (mut line, deadline) = (Vec::new(), Instant::now() + patience);
        let mut read = || {
            while line.last() != Some(&b'\n') {
                let left = deadline.checked_duration_since(Instant::now());
                self.stream
                    .get_ref()
                    .set_read_timeout(Some(left.ok_or(io::ErrorKind::TimedOut)?))?;
                let mut arrived = match self.stream.fill_buf() {
                    Ok([]) => return Err(io::Error::other("it has hung up")),
                    Ok(_) if line.len() > most => {
                        return Err(io::Error::other("its message is too long"));
                    }
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    arrived => arrived?,
                };
                let taken = arrived.read_until(b'\n', &mut line)?;
                self.stream.consume(taken);
            }
            Ok(serde_json::from_slice(&line)?)
        };
        read().map_err(|cause| self.lost(&cause))
    }

    fn lost(&self, cause: &io::Error) -> Failure {
        let is_silent = matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut);
        let cause = if is_silent { "it is silent".to_owned() } else { cause.to_string() };
        Failure::new(format!("lost {} ({cause}); its own messages should say why", self.name))
    }
}

pub(crate) struct Group {
    name: String,
    is_first: bool,
    /// To rank 0, or from it to all others in their order.
    links: Vec<Link>,
    epoch: Instant,
}

impl Group {
    pub(super) fn new(name: String, is_first: bool, links: Vec<Link>) -> Self {
        Self { name, is_first, links, epoch: Instant::now() }
    }

    /// A group of threads, joined through the calling thread's loopback interface.
    pub(crate) fn local(names: &[String]) -> io::Result<Vec<Self>> {
        let (listener, mut links) = (std::net::TcpListener::bind("127.0.0.1:0")?, Vec::new());
        let mut groups = Vec::new();
        for name in &names[1..] {
            let link = Link::new(names[0].clone(), TcpStream::connect(listener.local_addr()?)?)?;
            links.push(Link::new(name.clone(), listener.accept()?.0)?);
            groups.push(Self::new(name.clone(), false, vec![link]));
        }
        groups.insert(0, Self::new(names[0].clone(), true, links));
        Ok(groups)
    }

    pub(super) fn is_first(&self) -> bool {
        self.is_first
    }

    /// Gives rank 0 every rank's value, and the others nothing.
    pub(super) fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        value: T,
    ) -> Result<Vec<T>, Failure> {
        if !self.is_first {
            return self.links[0].send(&value).map(|()| Vec::new());
        }
        std::iter::once(Ok(value)).chain(self.links.iter_mut().map(Link::receive)).collect()
    }

    /// Waits for all ranks, and gives each the values of all, or else the first one's failure.
    pub(super) fn agree<T: Serialize + DeserializeOwned>(
        &mut self,
        own: Result<T, Failure>,
    ) -> Result<Vec<T>, Failure> {
        let gathered = self.gather(own.map_err(|failure| failure.within(&self.name)));
        if !self.is_first {
            return gathered.and_then(|_| self.links[0].receive()?);
        }
        let all = gathered.and_then(|all| all.into_iter().collect::<Result<Vec<_>, _>>());
        let sent = Vec::from_iter(self.links.iter_mut().map(|link| link.send(&all)));
        all.and_then(|all| sent.into_iter().collect::<Result<(), _>>().map(|()| all))
    }

    /// A moment soon to come that is the same for all, as nearly as their round trips allow.
    pub(super) fn choose_start(&mut self) -> Result<Instant, Failure> {
        let epoch = self.epoch;
        let clock = || epoch.elapsed().as_secs_f64();
        let start = if self.is_first {
            let mut offsets = Vec::new();
            let mut lead = 0.005;
            for link in &mut self.links {
                let (mut shortest, mut offset) = (f64::MAX, 0.0);
                for _ in 0..CLOCK_READINGS {
                    let asked = clock();
                    let theirs: f64 = link.send(&()).and_then(|()| link.receive())?;
                    let round_trip = clock() - asked;
                    if round_trip < shortest {
                        (shortest, offset) = (round_trip, theirs - asked - round_trip / 2.0);
                    }
                }
                offsets.push(offset);
                lead += shortest + 0.0002;
            }
            let start = clock() + lead;
            self.links
                .iter_mut()
                .zip(offsets)
                .try_for_each(|(link, offset)| link.send(&(start + offset)))?;
            start
        } else {
            let link = &mut self.links[0];
            (0..CLOCK_READINGS)
                .try_for_each(|_| link.receive().and_then(|()| link.send(&clock())))?;
            link.receive::<f64>()?
        };
        Ok(epoch + Duration::from_secs_f64(start.clamp(0.0, clock() + 60.0)))
    }
}
