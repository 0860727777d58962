//! Setting a connection up over a TCP stream, with a line from each end at a time.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};
use std::str::FromStr;

use crate::api::{field, not_a, patiently, swap_lines};
use crate::{Error, Result};

const REFUSED: &str = "refused: ";

pub(super) struct Greeting<'a>(&'a TcpStream);

/// The peer's line of `key=value` fields.
pub(super) struct Fields(String);

impl Greeting<'_> {
    /// Runs `set_up`, and tells the peer if this end cannot go on.
    pub(super) fn run<T>(
        stream: &TcpStream,
        set_up: impl FnOnce(&Greeting<'_>) -> Result<T>,
    ) -> Result<T> {
        set_up(&Greeting(stream)).inspect_err(|error| {
            if !matches!(error, Error::Handshake(_)) {
                let text = error.to_string().replace(char::is_control, " ");
                drop(swap_lines(stream, &format!("{REFUSED}{text:.500}")));
            }
        })
    }

    pub(super) fn swap(&self, line: &str) -> Result<String> {
        let answer = swap_lines(self.0, line)?;
        match answer.strip_prefix(REFUSED) {
            Some(reason) => Err(Error::Handshake(format!(
                "the peer cannot connect: {}",
                reason.trim().replace(char::is_control, " ")
            ))),
            None => Ok(answer),
        }
    }

    /// The first line, which names each end's role.
    pub(super) fn hello(&self, (ours, theirs): (&str, &str), fields: &str) -> Result<Fields> {
        let answer = self.swap(&format!("role={ours} {fields}"))?;
        match field::<String>(&answer, "role") {
            Some(role) if role == theirs => Ok(Fields(answer)),
            _ => Err(not_a(&format!("{theirs}'s greeting"), &answer)),
        }
    }

    /// Sends bytes whose number the peer knows.
    pub(super) fn give(&self, bytes: &[u8]) -> Result<()> {
        patiently(self.0, |stream| stream.write_all(bytes))
    }

    pub(super) fn take(&self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        patiently(self.0, |stream| stream.read_exact(&mut bytes)).map(|()| bytes)
    }

    pub(super) fn lacks(&self, what: &str) -> Error {
        Error::Handshake(format!("the peer offers no {what}; check that it is the right program"))
    }

    pub(super) fn local_ip(&self) -> Option<IpAddr> {
        Some(self.0.local_addr().ok()?.ip().to_canonical())
    }
}

impl Fields {
    pub(super) fn get<T: FromStr>(&self, key: &str) -> Result<T> {
        field(&self.0, key).ok_or_else(|| not_a(&format!("greeting with a valid {key}"), &self.0))
    }
}
