//! Large writes that complete chunk by chunk.
//!
//! Each chunk is a WRITE of its own, so a loss or a broken connection costs only the chunks that it
//! hits. Both ends have a [`Bitmap`] of what has landed, and only the rest is sent again.
//!
//! ```no_run
//! # use std::{net::TcpStream, time::Duration};
//! use anyrdma::reflect::Transport;
//! use anyrdma::reflect::partial::{Landing, Sender, SenderOptions};
//!
//! # fn both(into: anyrdma::Region, from: &anyrdma::Region, stream: &TcpStream) -> anyrdma::Result<()> {
//! // At one end. To resume, accept again.
//! let mut landing = Landing::new(into, 16 << 10)?;
//! let mut receiver = landing.accept(stream)?;
//! while let Some(bytes) = receiver.next(Duration::from_secs(10))? {
//!     println!("{bytes:?} can be used");
//! }
//!
//! // At the other:
//! let mut options = SenderOptions::default();
//! (options.transport, options.rate) = (Transport::Uc, Some(2_000_000_000));
//! let mut sender = Sender::connect(from, stream, options)?;
//! while !sender.advance(Duration::from_secs(1))? {
//!     println!("{} of {} chunks", sender.landed().count(), sender.landed().len());
//! }
//! # Ok(())
//! # }
//! ```
//!
//! On the wire, a chunk's immediate is its index. Now and then a SEND follows with three little-endian
//! words: how many chunks have been sent, and the start and end of a part of the bitmap, in bytes. The
//! answer is the first two words and that part. Any of these may be lost.

mod bitmap;
mod receiver;
mod sender;

pub use bitmap::Bitmap;
pub use receiver::{Landing, Receiver};
pub use sender::{Sender, SenderOptions};

use std::ops::Range;

use super::{check_limit, limits};
use crate::{Refusal, Result};

/// The most bytes of the bitmap in one answer.
const PART: usize = 240;

/// How a write is divided.
#[derive(Clone, Copy, Debug)]
struct Chunks {
    len: usize,
    size: usize,
}

impl Chunks {
    fn new(len: usize, size: usize) -> Result<Self> {
        if size == 0 {
            return Err(Refusal::Argument("a chunk needs at least one byte").into());
        }
        check_limit("bytes in a chunk", size, crate::limits::MESSAGE)?;
        check_limit("chunks in a partial write", len.div_ceil(size), limits::CHUNKS)?;
        Ok(Self { len, size })
    }

    fn count(self) -> usize {
        self.len.div_ceil(self.size)
    }

    fn bytes(self, chunk: usize) -> Range<usize> {
        chunk * self.size..self.len.min((chunk + 1) * self.size)
    }
}
