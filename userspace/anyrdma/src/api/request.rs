//! Describing work for a queue pair.

use anyrdma_protocol::memory::{Atomic, Segment};
use anyrdma_protocol::roce::{self, Flags, SendRequest, Verb};
use arrayvec::ArrayVec;

use super::Handle;
use crate::{Destination, Error, Region, RemoteRegion, Result, Slice, limits};

/// The local side of a request: a [`Region`], a [`Slice`], a list of slices, or plain bytes.
///
/// Plain bytes are copied when posted, up to [`QpOptions::max_inline`](crate::QpOptions) of them.
#[derive(Clone, Copy, Debug)]
pub struct Data<'a>(Form<'a>);

#[derive(Clone, Copy, Debug)]
enum Form<'a> {
    One(Slice<'a>),
    List(&'a [Slice<'a>]),
    Inline(&'a [u8]),
}

impl Data<'_> {
    pub(crate) fn len(self) -> usize {
        match self.0 {
            Form::One(slice) => slice.segment.len as usize,
            Form::List(list) => list.iter().map(|slice| slice.segment.len as usize).sum(),
            Form::Inline(bytes) => bytes.len(),
        }
    }

    #[inline]
    pub(crate) fn lower<E: Into<Error>>(
        self,
        post: impl FnOnce(roce::Data<'_>) -> Result<(), E>,
    ) -> Result<()> {
        const MAX: usize = limits::SEGMENTS as usize;
        let posted = match self.0 {
            Form::One(slice) => post(roce::Data::Segments(&[slice.segment])),
            Form::Inline(bytes) => post(roce::Data::Inline(bytes)),
            Form::List(list) if list.len() > MAX => {
                let (what, asked) = ("segments per request", list.len() as u64);
                return Err(roce::Error::Limit { what, asked, limit: limits::SEGMENTS }.into());
            }
            Form::List(list) => {
                let segments: ArrayVec<_, MAX> = list.iter().map(|slice| slice.segment).collect();
                post(roce::Data::Segments(&segments))
            }
        };
        posted.map_err(Into::into)
    }

    #[inline]
    pub(crate) fn as_buffer<E: Into<Error>>(
        self,
        post: impl FnOnce(&[Segment]) -> Result<(), E>,
    ) -> Result<()> {
        self.lower(|data| match data {
            roce::Data::Segments(segments) => post(segments).map_err(Into::<Error>::into),
            roce::Data::Inline(_) => {
                Err(roce::Error::Argument("a receive needs a region, not plain bytes").into())
            }
        })
    }
}

impl<'a> From<&'a Region> for Data<'a> {
    fn from(region: &'a Region) -> Self {
        region.slice(..).into()
    }
}

impl<'a> From<Slice<'a>> for Data<'a> {
    fn from(slice: Slice<'a>) -> Self {
        Self(Form::One(slice))
    }
}

impl<'a> From<&'a [Slice<'a>]> for Data<'a> {
    fn from(list: &'a [Slice<'a>]) -> Self {
        Self(Form::List(list))
    }
}

impl<'a, const N: usize> From<&'a [Slice<'a>; N]> for Data<'a> {
    fn from(list: &'a [Slice<'a>; N]) -> Self {
        Self(Form::List(list))
    }
}

impl<'a> From<&'a [u8]> for Data<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(Form::Inline(bytes))
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Data<'a> {
    fn from(bytes: &'a [u8; N]) -> Self {
        Self(Form::Inline(bytes))
    }
}

/// Work for [`QueuePair::post`](crate::QueuePair::post). By default it is signalled, with ID 0.
#[derive(Clone, Copy, Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<'a> {
    id: u64,
    verb: Verb,
    data: Data<'a>,
    flags: Flags,
    immediate: Option<u32>,
    destination: Option<&'a Destination>,
}

impl<'a> Request<'a> {
    #[inline]
    fn new(verb: Verb, data: impl Into<Data<'a>>) -> Self {
        Self {
            id: 0,
            verb,
            data: data.into(),
            flags: Flags::SIGNALLED,
            immediate: None,
            destination: None,
        }
    }

    /// Fills the peer's next receive buffer.
    #[inline]
    pub fn send(data: impl Into<Data<'a>>) -> Self {
        Self::new(Verb::Send { immediate: None }, data)
    }

    /// Sends a datagram of up to one path MTU from a UD queue pair.
    pub fn send_to(data: impl Into<Data<'a>>, destination: &'a Destination) -> Self {
        Self {
            destination: Some(destination),
            ..Self::new(Verb::SendTo { to: destination.inner, immediate: None }, data)
        }
    }

    /// Copies `data` to the start of `to`.
    #[inline]
    pub fn write(data: impl Into<Data<'a>>, to: RemoteRegion) -> Self {
        Self::new(Verb::Write { to: to.into(), immediate: None }, data)
    }

    /// Fills `buffer` from the start of `from`.
    #[inline]
    pub fn read(buffer: impl Into<Data<'a>>, from: RemoteRegion) -> Self {
        Self::new(Verb::Read(from.into()), buffer)
    }

    /// Adds to the aligned `u64` at the start of `target`. Its old value lands in the 8-byte `old`.
    pub fn fetch_add(old: impl Into<Data<'a>>, target: RemoteRegion, addend: u64) -> Self {
        Self::new(Verb::Atomic(target.into(), Atomic::FetchAdd(addend)), old)
    }

    /// Sets the aligned `u64` at the start of `target` to `new` if it is `expected`. Its old value
    /// lands in the 8-byte `old`.
    pub fn compare_swap(
        old: impl Into<Data<'a>>,
        target: RemoteRegion,
        expected: u64,
        new: u64,
    ) -> Self {
        Self::new(Verb::Atomic(target.into(), Atomic::CompareSwap { expected, new }), old)
    }

    /// Sets the ID that the completion will carry.
    #[inline]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Adds a value for the peer's completion to a SEND or a WRITE. A WRITE then uses up a receive.
    pub fn immediate(self, value: u32) -> Self {
        Self { immediate: Some(value), ..self }
    }

    /// Completes only if it fails. A later request's completion tells that this one has finished.
    #[inline]
    pub fn unsignalled(self) -> Self {
        Self { flags: self.flags - Flags::SIGNALLED, ..self }
    }

    /// Starts only once all earlier READs and atomics have finished. Without this, a READ may see
    /// what a later WRITE stores.
    pub fn fenced(self) -> Self {
        Self { flags: self.flags | Flags::FENCE, ..self }
    }

    /// Marks the peer's receive completion as solicited.
    pub fn solicited(self) -> Self {
        Self { flags: self.flags | Flags::SOLICITED, ..self }
    }

    #[inline]
    pub(super) fn lower(
        self,
        handle: &Handle,
        post: impl FnOnce(&SendRequest<'_>) -> Result<(), roce::Error>,
    ) -> Result<()> {
        let Self { id, mut verb, flags, .. } = self;
        if let Some(destination) = self.destination {
            destination.handle.check_same(handle)?;
        }
        match &mut verb {
            Verb::Send { immediate }
            | Verb::SendTo { immediate, .. }
            | Verb::Write { immediate, .. } => *immediate = self.immediate,
            _ if self.immediate.is_some() => {
                return Err(
                    roce::Error::Argument("only a SEND or a WRITE carries an immediate").into()
                );
            }
            _ => {}
        }
        self.data.lower(|data| post(&SendRequest { id, verb, data, flags }))
    }
}
