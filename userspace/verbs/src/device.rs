//! Listing and opening the device.

use std::cell::UnsafeCell;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;
use std::sync::{Arc, Mutex};

use anyrdma::Key;
use rustc_hash::FxHashSet;

use crate::abi::*;
use crate::async_events::AsyncEvent;
use crate::call::{Failure, Result, array, get, give, guard, lock, pointer, sign};
use crate::events::EventQueue;
use crate::nic::{Description, Nic, Process};
use crate::{cq, files, log, memory, qp, query, srq};

#[repr(C)]
struct Device {
    c: ibv_device,
    /// Vendor libraries look just past the C struct for their own operations.
    zeros: [usize; 16],
    guid: u64,
}

/// What a context's objects need of it. They keep it alive.
pub(crate) struct Context {
    pub(crate) nic: Arc<Nic>,
    pub(crate) events: EventQueue<AsyncEvent>,
    pub(crate) regions: Mutex<FxHashSet<Key>>,
}

#[repr(C)]
struct OpenDevice {
    c: UnsafeCell<verbs_context>,
    /// A copy, since the program may free its list.
    device: Device,
    context: Arc<Context>,
}

impl Device {
    fn new(description: &Description) -> Self {
        let name = &description.config.device;
        let c = ibv_device {
            node_type: IBV_NODE_CA,
            name: c_text(name),
            dev_name: c_text(files::NODE),
            dev_path: c_text(&format!("{}/{}", files::VERBS_CLASS, files::NODE)),
            ibdev_path: c_text(&format!("{}/{name}", files::CLASS)),
            ..ibv_device::default()
        };
        Self { c, zeros: [0; _], guid: description.guid() }
    }
}

/// Text in a C array, cut short if need be.
pub(crate) fn c_text<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| {
        text.as_bytes().get(index).copied().filter(|_| index + 1 < N).unwrap_or(0)
    })
}

impl OpenDevice {
    unsafe fn from_c<'a>(context: *mut ibv_context) -> Result<&'a Self> {
        unsafe {
            get(context, "the context")?;
            Ok(&*context.byte_sub(offset_of!(verbs_context, context)).cast())
        }
    }
}

impl Context {
    pub(crate) unsafe fn from_c<'a>(context: *mut ibv_context) -> Result<&'a Arc<Self>> {
        unsafe { OpenDevice::from_c(context) }.map(|open| &open.context)
    }
}

pub(crate) unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    /// Programs keep using a device after they have freed the list, so each is made once and kept.
    static DEVICES: Mutex<Vec<&Device>> = Mutex::new(Vec::new());
    pointer("ibv_get_device_list", || {
        let device = Process::get().description().map(|description| Device::new(&description));
        let device = device
            .map_err(|error| log::warn(format_args!("there is no RDMA device: {error}")))
            .ok();
        let device = device.map(|new| {
            anyrdma::raw::without_forks(|| {
                let mut all = lock(&DEVICES);
                let known = all
                    .iter()
                    .copied()
                    .find(|old| (old.c.name, old.guid) == (new.c.name, new.guid));
                known.unwrap_or_else(|| *all.push_mut(Box::leak(Box::new(new))))
            })
        });
        if let Some(count) = unsafe { count.as_mut() } {
            *count = device.is_some().into();
        }
        Ok(give(Box::new([device.map_or(ptr::null(), ptr::from_ref), ptr::null()])))
    })
}

pub(crate) unsafe extern "C" fn ibv_free_device_list(list: *mut [*mut ibv_device; 2]) {
    if !list.is_null() {
        drop(unsafe { Box::from_raw(list) });
    }
}

pub(crate) unsafe extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const u8 {
    unsafe { device.as_ref() }.map_or(ptr::null(), |device| device.name.as_ptr())
}

pub(crate) unsafe extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    unsafe { device.cast::<Device>().as_ref() }.map_or(0, |device| device.guid.to_be())
}

pub(crate) unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    pointer("ibv_open_device", || unsafe { get(device, "the device") }.and_then(|_| open()))
}

pub(crate) fn open() -> Result<*mut ibv_context> {
    let context = Context {
        nic: Process::get().nic()?,
        events: EventQueue::new()?,
        regions: Mutex::default(),
    };
    let ops = ibv_context_ops {
        query_device: query::ibv_query_device as Slot,
        query_port: query::ibv_query_port as Slot,
        alloc_mw: memory::alloc_mw as Slot,
        bind_mw: qp::bind_mw as Slot,
        dealloc_mw: memory::dealloc_mw as Slot,
        poll_cq: cq::poll_cq as Slot,
        req_notify_cq: cq::req_notify_cq as Slot,
        post_srq_recv: srq::post_srq_recv as Slot,
        post_send: qp::post_send as Slot,
        post_recv: qp::post_recv as Slot,
        ..ibv_context_ops::default()
    };
    // Programs only pass `cmd_fd` on, but it must be a descriptor.
    let descriptor = context.events.descriptor();
    let c = verbs_context {
        query_port: query::query_port as Slot,
        create_cq_ex: cq::create_cq_ex as Slot,
        query_device_ex: query::query_device_ex as Slot,
        create_qp_ex: qp::create_qp_ex as Slot,
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            ops,
            cmd_fd: descriptor,
            async_fd: descriptor,
            num_comp_vectors: cq::VECTORS,
            abi_compat: usize::MAX,
            ..ibv_context::default()
        },
        ..verbs_context::default()
    };
    let device = Device::new(&context.nic.description);
    let open =
        Box::into_raw(Box::new(OpenDevice { c: c.into(), device, context: Arc::new(context) }));
    // SAFETY: the box is new, and starts with the C struct.
    unsafe {
        let c = &raw mut (*open.cast::<verbs_context>()).context;
        (*c).device = &raw mut (*open).device.c;
        Ok(c)
    }
}

/// What the program has left behind stops at once, so that it may free the memory.
pub(crate) unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    sign("ibv_close_device", || {
        let open = unsafe { OpenDevice::from_c(context) }?;
        let Ok(raw) = open.context.nic.raw() else { return Ok(()) };
        let queue_pairs = lock(&open.context.nic.targets).queue_pairs_of(&open.context);
        for qpn in queue_pairs {
            raw.once_settled(qpn, |device| {
                device.modify_qp(qpn, anyrdma_protocol::roce::Transition::Reset)
            })?;
        }
        let regions = std::mem::take(&mut *lock(&open.context.regions));
        raw.with(|device| regions.into_iter().for_each(|key| device.revoke(key)));
        open.context.events.close();
        drop(unsafe {
            Box::from_raw(context.byte_sub(offset_of!(verbs_context, context)).cast::<OpenDevice>())
        });
        Ok(())
    })
}

/// Registering pins nothing, so forking needs no preparation.
pub(crate) extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}

pub(crate) extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Gives a file's text without its last newline, and returns its length.
pub(crate) unsafe extern "C" fn ibv_read_sysfs_file(
    directory: *const c_char,
    file: *const c_char,
    buffer: *mut u8,
    size: usize,
) -> c_int {
    let read = || {
        let [directory, file] = [directory, file]
            .map(|text| unsafe { get(text, "the path").map(|_| CStr::from_ptr(text)) });
        let path = Path::new(OsStr::from_bytes(directory?.to_bytes()))
            .join(OsStr::from_bytes(file?.to_bytes()));
        let text = files::read(&path)
            .map_err(|error| Failure::quiet(error.raw_os_error().unwrap_or(libc::EIO)))?;
        let text = text.strip_suffix(b"\n").unwrap_or(&text);
        if text.len() >= unsafe { array(buffer, size, "the buffer") }?.len() {
            return Err(Failure::quiet(libc::EOVERFLOW));
        }
        unsafe { buffer.copy_from([text, &[0]].concat().as_ptr(), text.len() + 1) };
        Ok(text.len() as c_int)
    };
    guard("ibv_read_sysfs_file", read).unwrap_or(-1)
}
