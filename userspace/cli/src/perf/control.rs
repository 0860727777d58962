//! The TCP connection beside the RDMA one: a line of JSON per message.

use std::cell::OnceCell;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use anyrdma::Endpoint;
use serde::{Deserialize, Serialize};

use super::Plan;
use crate::tcp::{self, MAX_LINE};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Message {
    /// From the client, with its queue pair's address.
    Hello { plan: Plan, address: String },
    /// From the server, once it is connected and has posted its receives.
    Ready { address: String, region: String },
    /// From the client: fill your buffers with the content of this round.
    Fill { round: u64 },
    /// From the client: your first buffers should now hold the content of this round.
    Check { round: u64, messages: u32 },
    /// From the client: that was all.
    Finish { messages: u64 },
    /// From the server, for each of the three above, with the SENDs that it has had.
    Done {
        retransmits: u64,
        #[serde(default)]
        received: u64,
    },
    /// From either end, as its last word.
    Failed { reason: String },
}

pub(super) struct Control {
    pub(super) stream: TcpStream,
    inbox: OnceCell<mpsc::Receiver<Result<Message, serde_json::Error>>>,
    /// "client" or "server".
    peer: &'static str,
}

impl Control {
    pub(super) fn new(stream: TcpStream, peer: &'static str) -> Self {
        Self { stream, inbox: OnceCell::new(), peer }
    }

    /// From now on a thread reads the stream, so that a spinning loop can look for messages at no cost.
    pub(super) fn listen(&self) -> Result<()> {
        let (mut reader, (post, inbox)) =
            (BufReader::new(self.stream.try_clone()?), mpsc::sync_channel(1));
        thread::Builder::new().spawn(move || {
            let mut line = Vec::new();
            while reader
                .by_ref()
                .take(MAX_LINE)
                .read_until(b'\n', &mut line)
                .is_ok_and(|len| len > 0)
                && post.send(serde_json::from_slice(&line)).is_ok()
            {
                line.clear();
            }
        })?;
        self.inbox.get_or_init(|| inbox);
        Ok(())
    }

    pub(super) fn local_ip(&self, endpoint: &Endpoint) -> IpAddr {
        tcp::local_ip(&self.stream, endpoint)
    }

    pub(super) fn send(&self, message: &Message) -> Result<()> {
        tcp::send(&self.stream, message).map_err(|_| self.gone())
    }

    /// Tells the other end why we give up, if it still listens.
    pub(super) fn report<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome
            .inspect_err(|error| drop(self.send(&Message::Failed { reason: format!("{error:#}") })))
    }

    #[inline]
    pub(super) fn try_receive(&self) -> Result<Option<Message>> {
        match self.inbox.get().map_or(Err(TryRecvError::Empty), mpsc::Receiver::try_recv) {
            Ok(message) => self.accept(message).map(Some),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(self.gone()),
        }
    }

    pub(super) fn receive(&self, patience: Duration) -> Result<Message> {
        let Some(inbox) = self.inbox.get() else {
            return match tcp::read_line(&self.stream, patience) {
                Ok(line) => self.accept(serde_json::from_slice(&line)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => Err(self.silent(patience)),
                Err(_) => Err(self.gone()),
            };
        };
        match inbox.recv_timeout(patience) {
            Ok(message) => self.accept(message),
            Err(RecvTimeoutError::Timeout) => Err(self.silent(patience)),
            Err(RecvTimeoutError::Disconnected) => Err(self.gone()),
        }
    }

    fn accept(&self, message: Result<Message, serde_json::Error>) -> Result<Message> {
        match message {
            Ok(Message::Failed { reason }) => {
                bail!("the {} failed: {}", self.peer, reason.replace(char::is_control, " "))
            }
            Ok(message) => Ok(message),
            Err(_) => Err(self.confused()),
        }
    }

    pub(super) fn confused(&self) -> anyhow::Error {
        anyhow!(
            "the {} does not speak this version of `anyrdma perf`; check the port, and run the same version at both ends",
            self.peer
        )
    }

    pub(super) fn silent(&self, patience: Duration) -> anyhow::Error {
        anyhow!(
            "the {} has not answered for {patience:?}; check that the peer is still running, and that the link is up",
            self.peer
        )
    }

    fn gone(&self) -> anyhow::Error {
        anyhow!(
            "the {} went away in mid-run; check why the peer stopped, and start it again",
            self.peer
        )
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // This also ends the reading thread.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
