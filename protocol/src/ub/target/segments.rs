//! The regions that peers can reach by token.

use crate::index::Index;
use crate::memory::{Access, DomainId, Key, Regions, Segment, Span};
use crate::ub::shared::Random;
use crate::ub::{Error, limits};
use crate::wire::ub::{Range, Verdict};

/// What opens a region to peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Export {
    /// Names it, in 20 bits.
    pub token_id: u32,
    /// Its secret.
    pub token: u32,
}

#[derive(Debug, Default)]
pub(in crate::ub) struct Segments(Index<u32, (u32, DomainId, Key)>);

impl Segments {
    pub(in crate::ub) fn insert(
        &mut self,
        random: &mut Random,
        domain: DomainId,
        key: Key,
    ) -> Result<Export, Error> {
        Error::check_limit("segments", self.0.len() + 1, limits::OBJECTS)?;
        // At least half of all IDs are free.
        loop {
            let export = Export { token_id: random.draw() >> 12, token: random.draw() };
            if !self.0.contains(export.token_id) {
                self.0.insert(export.token_id, (export.token, domain, key));
                return Ok(export);
            }
        }
    }

    pub(in crate::ub) fn remove(&mut self, token_id: u32) {
        self.0.remove(token_id);
    }

    /// Checks token, rights and bounds. As the specification says, an empty range needs no token.
    #[inline(always)]
    pub(in crate::ub) fn locate(
        &self,
        regions: &Regions,
        Range { address, token_id, len }: Range,
        token: Option<u32>,
        needs: Access,
    ) -> Result<Span, Verdict> {
        match self.0.get(token_id) {
            _ if len == 0 => Ok(Span::default()),
            Some((secret, domain, key)) if token == Some(secret) => regions
                .resolve(domain, Segment { address, len, key }, needs)
                .map_err(|_| Verdict::Abort),
            _ => Err(Verdict::Abort),
        }
    }
}
