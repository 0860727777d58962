//! What the XDP program counts. The loader compiles this file too.

/// The fate of one frame, and its index in the `VERDICTS` map.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Verdict {
    /// Handed to the AF_XDP socket of its arrival queue.
    Redirected,
    /// Not ours, so left to the kernel.
    Passed,
    /// Ours, but left to the kernel because its queue has no socket.
    NoSocket,
    /// Ours, but dropped because its source is not on the allow-list.
    NotAllowed,
}

impl Verdict {
    pub const COUNT: u32 = Self::NotAllowed as u32 + 1;
}
