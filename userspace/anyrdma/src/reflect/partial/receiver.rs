//! The end at which chunks land.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::{Bitmap, Chunks, PART};
use crate::reflect::carrier::{Carrier, Event, Message};
use crate::reflect::greeting::Greeting;
use crate::reflect::wire::words;
use crate::{Access, Error, Refusal, Region, Result};

/// Once all has landed, the sender's last questions are answered until it says goodbye, or has been
/// silent for this long.
const LINGER: Duration = Duration::from_secs(1);

/// The memory that a partial write fills, and how far that has got. It outlives connections.
#[derive(Debug)]
pub struct Landing {
    region: Region,
    chunks: Chunks,
    landed: Bitmap,
    /// Chunks that have landed, and that the application has not been given yet.
    news: VecDeque<usize>,
    /// Of the source that the landed chunks are from.
    digest: u128,
}

impl Landing {
    /// All of `region` is to be filled, `chunk` bytes at a time. It needs [`Access::REMOTE_WRITE`].
    ///
    /// On UC one lost packet costs its whole chunk, so keep that to about 16 packets.
    pub fn new(region: Region, chunk: usize) -> Result<Self> {
        if !region.allows(Access::REMOTE_WRITE) {
            return Err(Refusal::Argument("a landing's region needs the right REMOTE_WRITE").into());
        }
        let chunks = Chunks::new(region.len(), chunk)?;
        Ok(Self {
            region,
            chunks,
            landed: Bitmap::new(chunks.count()),
            news: VecDeque::new(),
            digest: 0,
        })
    }

    /// The memory. A chunk that has not landed may hold a part of its bytes.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Gives the memory back.
    pub fn into_region(self) -> Region {
        self.region
    }

    /// The chunks that have landed.
    pub fn landed(&self) -> &Bitmap {
        &self.landed
    }

    /// Connects to the [`Sender`](super::Sender) at the other end of `stream`, which is then free for
    /// other use. One whose bytes are not those that have begun to land is refused.
    pub fn accept(&mut self, stream: &TcpStream) -> Result<Receiver<'_>> {
        let carrier = Greeting::run(stream, |greeting| {
            let Chunks { len, size } = self.chunks;
            let window = self.region.handle.with(|engine| engine.links.max_window());
            let theirs = greeting
                .hello(("landing", "sender"), &format!("len={len} chunk={size} window={window}"))?;
            let digest = theirs.get("digest")?;
            if theirs.get::<usize>("len")? != len {
                return Err(Refusal::Argument("the source and the landing differ in length").into());
            }
            if self.landed.count() > 0 && digest != self.digest {
                let changed =
                    "the source is not the one that has begun to land; start a new landing";
                return Err(Refusal::Argument(changed).into());
            }
            self.digest = digest;
            let mut carrier =
                Carrier::open(&self.region.domain(), greeting, theirs.get("transport")?)?;
            carrier.queues.swap_regions(greeting, Some(&self.region))?;
            greeting.give(self.landed.as_bytes()).map(|()| carrier)
        })?;
        Ok(Receiver { landing: self, carrier, heard_at: Instant::now() })
    }
}

/// One connection's part in filling a [`Landing`]. The sender gets on only while it is called.
#[derive(Debug)]
pub struct Receiver<'a> {
    landing: &'a mut Landing,
    carrier: Carrier,
    heard_at: Instant,
}

impl Receiver<'_> {
    /// The memory and the bitmap.
    pub fn landing(&self) -> &Landing {
        self.landing
    }

    /// Waits for a chunk to land, and returns its bytes' range. Each comes once over all connections,
    /// in any order. Gives `None` once all have, and the sender has gone or been silent for a second.
    pub fn next(&mut self, timeout: Duration) -> Result<Option<Range<usize>>> {
        let start = Instant::now();
        loop {
            if self.landing.news.is_empty() {
                self.poll();
            }
            if let Some(chunk) = self.landing.news.pop_front() {
                return Ok(Some(self.landing.chunks.bytes(chunk)));
            }
            let (left, mut pause) = (timeout.saturating_sub(start.elapsed()), Duration::MAX);
            if self.landing.landed.is_full() {
                pause = LINGER.saturating_sub(self.heard_at.elapsed());
                if self.carrier.end.is_some() || pause.is_zero() {
                    return Ok(None);
                }
            }
            self.carrier.check()?;
            self.carrier.rest(pause.min(left));
            if left.is_zero() {
                return Err(Error::Timeout(timeout));
            }
        }
    }

    fn poll(&mut self) {
        let Self { landing: Landing { landed, news, .. }, carrier, heard_at } = self;
        let mut question = None;
        carrier.poll(|event, now| {
            match event {
                Event::Landed(chunk) if landed.insert(chunk as usize) => {
                    news.push_back(chunk as usize)
                }
                // A later question covers an earlier one.
                Event::Message(bytes) => {
                    question = Some(words(bytes).ok_or("sent something that is no question")?)
                }
                _ => {}
            }
            *heard_at = now;
            Ok(())
        });
        let Some([sent, start, end]) = question.filter(|_| carrier.has_room()) else { return };
        match landed.as_bytes().get(start as usize..end as usize).filter(|part| part.len() <= PART)
        {
            Some(part) => {
                let words = [sent, start].map(u64::to_le_bytes);
                carrier
                    .send(&words.as_flattened().iter().chain(part).copied().collect::<Message>());
            }
            None => carrier.give_up("asks about chunks that do not exist"),
        }
    }
}
