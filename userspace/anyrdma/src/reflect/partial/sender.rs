//! The end that sends the chunks which are missing, pass after pass.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use twox_hash::XxHash3_128;

use super::{Bitmap, Chunks, PART};
use crate::reflect::Transport;
use crate::reflect::carrier::{Carrier, Event};
use crate::reflect::greeting::Greeting;
use crate::reflect::limits::DEPTH;
use crate::reflect::queues::Remote;
use crate::reflect::wire::words;
use crate::{Error, Refusal, Region, Result};

/// A question that has had no answer for this long is asked again.
const ASK_AGAIN: Duration = Duration::from_millis(20);
/// How much of a pause a paced sender may make up for.
const SLACK: Duration = Duration::from_micros(500);

/// How to [connect](Sender::connect). Start from the default, and change what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SenderOptions {
    /// RC by default. The receiver follows.
    pub transport: Transport,
    /// Bits of payload a second: no limit by default. UC has no congestion control, so set it there.
    /// Whatever it is, no more is under way than the receiver's buffers hold.
    pub rate: Option<u64>,
    /// How long sent chunks may go without any landing: 10 s by default.
    pub patience: Duration,
}

impl Default for SenderOptions {
    fn default() -> Self {
        Self { transport: Transport::Rc, rate: None, patience: Duration::from_secs(10) }
    }
}

/// One connection's part in writing a region to a [`Landing`](super::Landing).
#[derive(Debug)]
pub struct Sender<'a> {
    source: &'a Region,
    carrier: Carrier,
    remote: Remote,
    options: SenderOptions,
    chunks: Chunks,
    landed: Bitmap,
    /// Where this pass goes on.
    cursor: usize,
    /// The chunks that no answer has covered yet, in rising order, and the most that there may be.
    unconfirmed: VecDeque<usize>,
    window: usize,
    sent: u64,
    bytes_sent: u64,
    /// When the last question left, and how many chunks had been sent then.
    asked: (Instant, u64),
    next_departure: Instant,
    /// The time in calls since a chunk was last seen to land.
    stalled: Duration,
}

impl<'a> Sender<'a> {
    /// Connects to the landing that accepts at the other end of `stream`, which is then free for other
    /// use, and learns what it has already. Leave `source` unchanged until all has landed.
    pub fn connect(source: &'a Region, stream: &TcpStream, options: SenderOptions) -> Result<Self> {
        let (len, transport) = (source.len(), options.transport);
        Greeting::run(stream, |greeting| {
            if options.rate == Some(0) {
                return Err(Refusal::Argument("a rate of 0 would send nothing").into());
            }
            let ours =
                format!("transport={} len={len} digest={}", transport.name(), digest(source));
            let theirs = greeting.hello(("sender", "landing"), &ours)?;
            let chunks = Chunks::new(len, theirs.get("chunk")?)?;
            let mut carrier = Carrier::open(&source.domain(), greeting, transport)?;
            let remote = carrier.queues.swap_regions(greeting, None)?;
            let mut landed = Bitmap::new(chunks.count());
            landed.merge(0, &greeting.take(landed.as_bytes().len())?);
            let packets = chunks.size.div_ceil(carrier.queues.path()?.1.bytes() as usize);
            // A reliable transport has a window of its own, which ours should keep full.
            let room = theirs.get::<u32>("window")? as usize / packets;
            let window =
                if transport == Transport::Uc { (room * 3 / 4).max(1) } else { 2 * room + 4 };
            Ok(Self {
                source,
                carrier,
                remote: remote.ok_or_else(|| greeting.lacks("memory"))?,
                options,
                chunks,
                landed,
                cursor: 0,
                unconfirmed: VecDeque::new(),
                window: window.min(DEPTH),
                sent: 0,
                bytes_sent: 0,
                asked: (Instant::now(), 0),
                next_departure: Instant::now(),
                stalled: Duration::ZERO,
            })
        })
    }

    /// The chunks that are known to have landed.
    pub fn landed(&self) -> &Bitmap {
        &self.landed
    }

    /// The bytes in each chunk but the last.
    pub fn chunk_size(&self) -> usize {
        self.chunks.size
    }

    /// The payload sent on this connection, with chunks that were sent again.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    /// Sends for up to `time`, and returns whether all has landed. After an error, connect again.
    pub fn advance(&mut self, time: Duration) -> Result<bool> {
        let (start, mut now) = (Instant::now(), Instant::now());
        loop {
            let count = self.landed.count();
            while self.poll() {}
            if self.landed.is_full() {
                self.carrier.say_goodbye();
                return Ok(true);
            }
            self.carrier.check()?;
            let before = std::mem::replace(&mut now, Instant::now());
            if self.landed.count() > count {
                self.stalled = Duration::ZERO;
            } else if !self.unconfirmed.is_empty() {
                self.stalled += now - before;
            }
            if self.stalled > self.options.patience {
                return Err(Error::Ended(format!(
                    "no chunk has landed for {:?}; check that the receiver is running, and that the path carries the MTU",
                    self.options.patience
                )));
            }
            let pause = self.send(now)?;
            let left = time.saturating_sub(now - start);
            self.carrier.rest(pause.min(left));
            if left.is_zero() {
                return Ok(false);
            }
        }
    }

    fn poll(&mut self) -> bool {
        let Self { carrier, landed, unconfirmed, sent, .. } = self;
        carrier.poll(|event, _| {
            if let Event::Message(answer) = event {
                let [covered, start] = words(answer).ok_or("sent something that is no answer")?;
                let later = sent.checked_sub(covered).ok_or("answers what was never asked")?;
                landed.merge(start as usize, &answer[16..]);
                unconfirmed.drain(..unconfirmed.len().saturating_sub(later as usize));
            }
            Ok(())
        })
    }

    /// Sends what may go now, and returns how long it is until more may.
    fn send(&mut self, now: Instant) -> Result<Duration> {
        while let Some(chunk) = self.next_chunk() {
            if self.next_departure > now {
                self.ask_if(now - self.asked.0 >= ASK_AGAIN, now);
                return Ok(ASK_AGAIN.min(self.next_departure - now));
            }
            let bytes = self.chunks.bytes(chunk);
            let (to, len) = ((&self.remote, bytes.start as u64), bytes.len() as u64);
            self.carrier.write(self.source.slice(bytes).into(), to, Some(chunk as u32))?;
            self.unconfirmed.push_back(chunk);
            (self.cursor, self.sent, self.bytes_sent) =
                (chunk + 1, self.sent + 1, self.bytes_sent + len);
            if let Some(rate) = self.options.rate {
                let wire_time = Duration::from_secs_f64(8.0 * len as f64 / rate as f64);
                self.next_departure = self.next_departure.max(now - SLACK) + wire_time;
            }
            self.ask_if(self.sent - self.asked.1 >= self.window.div_ceil(4) as u64, now);
        }
        self.ask_if(self.sent > self.asked.1 || now - self.asked.0 >= ASK_AGAIN, now);
        Ok(ASK_AGAIN)
    }

    /// The next missing chunk, if there is room for it, and one answer can cover it too.
    fn next_chunk(&mut self) -> Option<usize> {
        if self.unconfirmed.len() >= self.window || !self.carrier.has_room() {
            return None;
        }
        let (len, landed) = (self.landed.len(), &self.landed);
        let missing_from = |start| (start..len).find(|&chunk| !landed.contains(chunk));
        self.cursor = missing_from(self.cursor).unwrap_or(len);
        match self.unconfirmed.front() {
            None if self.cursor == len => missing_from(0),
            Some(oldest) if self.cursor == len || self.cursor / 8 - oldest / 8 >= PART => None,
            _ => Some(self.cursor),
        }
    }

    fn ask_if(&mut self, is_due: bool, now: Instant) {
        let span = self.unconfirmed.front().zip(self.unconfirmed.back());
        if let Some((&first, &last)) = span.filter(|_| is_due && self.carrier.has_room()) {
            let question = [self.sent, first as u64 / 8, last as u64 / 8 + 1];
            self.carrier.send(question.map(u64::to_le_bytes).as_flattened());
            self.asked = (now, self.sent);
        }
    }
}

fn digest(region: &Region) -> u128 {
    let (mut hasher, mut buffer) = (XxHash3_128::new(), vec![0; 64 << 10]);
    for offset in (0..region.len()).step_by(buffer.len()) {
        let step = &mut buffer[..(region.len() - offset).min(64 << 10)];
        region.read(offset, step);
        hasher.write(step);
    }
    hasher.finish_128()
}
