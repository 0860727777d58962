//! Talking to a peer over a TCP stream that stays its owner's.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_LINE: usize = 4096;

/// Sends a line and reads one, byte by byte so as to leave the rest of the stream alone.
pub(crate) fn swap_lines(stream: &TcpStream, line: &str) -> Result<String> {
    let answer = patiently(stream, |stream| {
        stream.write_all(format!("{line}\n").as_bytes())?;
        let (mut answer, mut byte) = (Vec::new(), [0]);
        while byte != *b"\n" && answer.len() < MAX_LINE {
            stream.read_exact(&mut byte)?;
            answer.extend(byte);
        }
        Ok(String::from_utf8_lossy(&answer).into_owned())
    })?;
    if !answer.ends_with('\n') {
        return Err(Error::Handshake(format!(
            "the peer sent a line of over {MAX_LINE} bytes; check that it is the right program"
        )));
    }
    Ok(answer)
}

/// A socket's own timeouts start anew with each byte that a peer lets trickle.
pub(crate) struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl Timed<'_> {
    fn in_time(&self) -> io::Result<&TcpStream> {
        if Instant::now() < self.deadline {
            Ok(self.stream)
        } else {
            Err(io::ErrorKind::TimedOut.into())
        }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.in_time()?.read(bytes)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.in_time()?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `talk` with timeouts of our own, and explains a failure.
pub(crate) fn patiently<T>(
    stream: &TcpStream,
    talk: impl FnOnce(&mut Timed<'_>) -> io::Result<T>,
) -> Result<T> {
    let timed = || {
        let (reading, writing) = (stream.read_timeout()?, stream.write_timeout()?);
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        let outcome = talk(&mut Timed { stream, deadline: Instant::now() + 2 * TIMEOUT });
        stream.set_read_timeout(reading)?;
        stream.set_write_timeout(writing)?;
        outcome
    };
    timed().map_err(|cause| {
        let what = match cause.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                format!("said nothing for {TIMEOUT:?}")
            }
            io::ErrorKind::UnexpectedEof => "broke off".to_owned(),
            _ => format!("broke off ({cause})"),
        };
        Error::Handshake(format!(
            "the peer {what} during the handshake; its own messages should say why"
        ))
    })
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_peer_that_is_still_talking_at_the_deadline_has_timed_out() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(b"more").unwrap();
        let mut late = Timed { stream: &OwnedFd::from(ours).into(), deadline: Instant::now() };
        let outcomes = [late.read(&mut [0]), late.write(&[0])];
        assert_eq!(outcomes.map(|it| it.unwrap_err().kind()), [io::ErrorKind::TimedOut; 2]);
    }

    #[test]
    fn a_line_past_the_limit_is_refused_as_such() {
        let answer_to = |len| {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            writeln!(theirs, "{}", "x".repeat(len - 1)).unwrap();
            swap_lines(&OwnedFd::from(ours).into(), "hello")
        };
        assert_eq!(answer_to(MAX_LINE).unwrap().len(), MAX_LINE);
        assert!(answer_to(MAX_LINE + 1).unwrap_err().to_string().contains("over 4096 bytes"));
    }
}
