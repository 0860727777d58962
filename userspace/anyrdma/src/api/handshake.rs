//! Talking to a peer over a TCP stream that stays its owner's.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_LINE: usize = 4096;

/// Sends a line and reads one, byte by byte so as to leave the rest of the stream alone.
pub(crate) fn swap_lines(stream: &TcpStream, line: &str) -> Result<String> {
    let answer = patiently(stream, |mut stream| {
        stream.write_all(format!("{line}\n").as_bytes())?;
        let (mut answer, mut byte) = (Vec::new(), [0]);
        let start = std::time::Instant::now();
        while byte != *b"\n" && answer.len() < MAX_LINE {
            if start.elapsed() > 2 * TIMEOUT {
                return Err(io::ErrorKind::TimedOut.into());
            }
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

/// Runs `talk` with timeouts of our own, and explains a failure.
pub(crate) fn patiently<T>(
    stream: &TcpStream,
    talk: impl FnOnce(&TcpStream) -> io::Result<T>,
) -> Result<T> {
    let timed = || {
        let (reading, writing) = (stream.read_timeout()?, stream.write_timeout()?);
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        let outcome = talk(stream);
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
